#pragma once

#include "core/criu/common_pages.h"
#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// The way from a dump to its store, on which chunks can wait in RAM. Any thread may use it.
class WaitingChunks {
 public:
  /// Fills its argument with the start of a chunk.
  using Read = std::function<void(MutableBytes)>;

  explicit WaitingChunks(ChunkStore& store) : store_(store) {}

  /// From now on chunks wait in `room`, until it is full. It must outlive this.
  void keep_in(MutableBytes room);
  /// `place` has no bytes. With `match`, it takes match.writes() sequence numbers from its own on.
  void put(const Chunk& place, std::size_t bytes, const Read& read,
           const CommonPages::Match& match = {});
  /// Stores all that has waited. Call it while no put() is under way.
  void flush(Pipeline& pipeline);

 private:
  struct Waiting {
    Chunk chunk;
    CommonPages::Original* original = nullptr;
  };

  void put_own(Chunk chunk, std::size_t bytes, const Read& read, CommonPages::Original* original);
  void store(const Waiting& one);
  void refer(const Waiting& one);

  ChunkStore& store_;
  std::mutex mutex_;
  MutableBytes room_;
  std::vector<Waiting> copies_;
  std::vector<Waiting> references_;  // to originals that are not stored yet
};

}  // namespace ckpt
