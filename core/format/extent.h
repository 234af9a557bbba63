#pragma once

#include <vector>

#include "core/format/record.h"

namespace ckpt {

struct RecordLocation {
  std::uint32_t pack = 0;  ///< Position in the manifest's list of packs.
  std::uint32_t bytes = 0;
  std::uint64_t offset = 0;

  auto operator<=>(const RecordLocation&) const = default;
};

/// One write to a stream, and where its bytes are. This is also the index's entry, byte for byte.
struct Extent {
  std::uint32_t stream = 0;
  std::uint32_t length = 0;
  std::uint64_t offset = 0;
  std::uint64_t sequence = 0;
  Hash hash;
  RecordLocation record;  ///< All zero if the extent is all zeros.

  bool is_zero() const { return record.bytes == 0; }
  auto operator<=>(const Extent&) const = default;
};
static_assert(sizeof(Extent) == 56 && std::has_unique_object_representations_v<Extent>);

/// The extent that the record at `location` describes.
Extent extent_of(const RecordHeader& header, RecordLocation location);

/// A header for the same write, as yet without a payload.
RecordHeader header_of(const Extent& extent);

/// Puts extents in index order: by stream, then by sequence.
void sort_extents(std::vector<Extent>& extents);
/// The extents of one stream, out of a list in index order.
std::span<const Extent> extents_of_stream(std::span<const Extent> extents, std::uint32_t stream);

/// A range of a stream's final content, which lies within one extent or is all zeros.
struct Piece {
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  const Extent* extent = nullptr;  ///< Null for zeros.

  /// Where the piece starts within its extent's chunk.
  std::uint32_t skip() const {
    return extent != nullptr ? static_cast<std::uint32_t>(offset - extent->offset) : 0;
  }
};

/// Tiles [from, size) in ascending order. Where `extents` overlap the later one wins, and what
/// none covers is zeros. The pieces point into `extents`.
std::vector<Piece> resolve_pieces(std::span<const Extent> extents, std::uint64_t size,
                                  std::uint64_t from = 0);

}  // namespace ckpt
