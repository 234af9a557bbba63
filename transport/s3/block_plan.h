#pragma once

#include <map>
#include <span>
#include <vector>

#include "core/format/extent.h"
#include "core/format/manifest.h"

namespace ckpt::s3 {

/// A snapshot's records, grouped into the ranges that a download asks for.
struct BlockPlan {
  /// Neighbours in one pack that one reader needs at about the same time.
  struct Block {
    std::uint32_t pack = 0;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::size_t records = 0;
    /// Each reads at its own pace: the job's files, CRIU's files, and every other stream.
    std::size_t reader = 0;
    /// It holds small files, without which CRIU cannot begin.
    bool is_urgent = false;

    std::uint64_t bytes() const { return end - begin; }
  };

  /// The reader of the job's files. A restore reads only those that have changed.
  static constexpr std::size_t kOfFiles = 0;

  /// `extents` are in index order. No block exceeds `block_bytes`, which must hold any record.
  BlockPlan(std::span<const Extent> extents, std::span<const StreamInfo> streams,
            std::uint64_t block_bytes);

  std::vector<Block> blocks;  ///< In the order in which the index first needs them.
  std::map<RecordLocation, std::size_t> block_of;
  std::size_t readers = 0;
};

}  // namespace ckpt::s3
