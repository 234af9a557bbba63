#pragma once

#include "core/pipeline/compression_governor.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

enum class Compression { kAuto, kAlways, kNever };

/// One write to a stream, of 1 to kChunkBytesMax bytes.
struct Chunk {
  std::uint32_t stream = 0;
  std::uint64_t offset = 0;
  std::uint64_t sequence = 0;
  Bytes bytes;
};

/// The saving half of the pipeline: zero test, hash, encode, write. Chunks may come from any
/// thread. After the first failure, it drops every chunk.
class ChunkStore {
 public:
  /// Learns whether the chunk's record was written. Runs once, on any thread, and must not throw.
  using Done = std::function<void(bool written)>;

  ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression);

  /// Queues `chunk`, whose bytes must stay valid until `done` runs.
  void submit(const Chunk& chunk, Done done);
  /// Encodes `chunk` on this thread, which may wait for a buffer, and queues its record.
  void store(const Chunk& chunk, const Done& done = nullptr);
  /// Stores all of `chunks` again, in the same streams.
  void copy_from(StoredChunks& chunks);

  void throw_if_failed() const { tasks_.throw_if_failed(); }
  /// Waits for all that was submitted, and returns every extent so far in index order.
  std::vector<Extent> drain();

 private:
  bool should_compress() const;
  BufferPool::Buffer acquire_buffer();

  Pipeline& pipeline_;
  RecordSink& sink_;
  const Compression compression_;
  CompressionGovernor governor_;
  std::mutex mutex_;
  std::vector<Extent> extents_;
  TaskGroup tasks_;
};

}  // namespace ckpt
