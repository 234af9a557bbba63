#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "core/format/hash.h"

namespace ckpt::tracker {

/// Encoded chunks in the job's own memory, by content, on huge pages.
class RamArena {
 public:
  /// A stretch of the arena that one thread fills by itself, so that no two fault the same page.
  struct Cursor {
    std::uint64_t at = 0;
    std::uint64_t end = 0;
  };

  RamArena() = default;
  RamArena(const RamArena&) = delete;
  RamArena& operator=(const RamArena&) = delete;
  ~RamArena() { clear(); }

  /// Drops all but `wanted`, and makes room for `threads` to add those of them that it lacks. False
  /// if there is no such address space.
  bool prepare_for(const std::vector<Hash>& wanted, unsigned threads);
  /// Empty if it lacks that content. Not while others add.
  Bytes find(Hash hash) const;
  /// Any thread may call this.
  void add(Hash hash, Bytes payload, Cursor& cursor);
  void clear();

  std::uint64_t bytes_in_use() const { return end_; }

 private:
  Cursor take_room(std::uint64_t bytes);

  MutableBytes memory_;
  std::uint64_t end_ = 0;  // of what has ever been written
  std::mutex mutex_;
  std::map<Hash, Bytes> payloads_;
  std::vector<Cursor> holes_;
};

}  // namespace ckpt::tracker
