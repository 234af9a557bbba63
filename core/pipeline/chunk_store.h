#pragma once

#include <map>

#include "core/pipeline/compression_governor.h"
#include "core/pipeline/feeder.h"

namespace ckpt {

enum class Compression { kAuto, kAlways, kNever };

/// One write to a stream, of 1 to kChunkBytesMax bytes.
struct Chunk {
  std::uint32_t stream = 0;
  std::uint64_t offset = 0;
  std::uint64_t sequence = 0;
  Bytes bytes;
};

/// The saving half of the pipeline: zero test, hash, seen before?, encode, write. Chunks may come
/// from any thread. After the first failure, it drops every chunk.
class ChunkStore {
 public:
  /// Learns whether the chunk is in the sink. Runs once, on any thread, and must not throw.
  using Done = std::function<void(bool written)>;

  /// Another store, to which each chunk goes on once it is in this one's sink.
  struct Downstream {
    ChunkStore* store = nullptr;
    RecordSource* written = nullptr;   ///< Reads this one's sink.
    bool chooses_compression = false;  ///< What it would compress, this one does for it.
  };

  ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression);
  ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression, Downstream downstream);
  /// What is given to submit() and submit_copy() then waits for the sink on `feeder`, which must
  /// outlive this, and never on a worker.
  ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression, Feeder& feeder);

  /// Queues `chunk`, whose bytes must stay valid until `done` runs.
  void submit(const Chunk& chunk, Done done);
  /// Encodes `chunk` on this thread, which may wait for a buffer, and queues its record. Returns
  /// its header, with which submit_known() can write the same content elsewhere.
  RecordHeader store(const Chunk& chunk, const Done& done = nullptr);
  /// Queues a chunk that has been hashed and encoded elsewhere. Its payload follows the header's
  /// place in `record`, which becomes the record, and must stay valid until `done` runs.
  void submit_encoded(const RecordHeader& header, MutableBytes record, Done done);
  /// Stores a content that no stream has yet, so that a later write of it needs no payload. It
  /// works as store() does. For submit_encoded(), see as_unplaced().
  RecordHeader store_ahead(Bytes bytes);
  /// Adds a write of zeros or of such a content, after drain(). It leaves no record, so only the
  /// index has it.
  void refer(const RecordHeader& header);
  /// The plain bytes of such contents that the sink did not have.
  std::uint64_t bytes_ahead() const { return bytes_ahead_; }
  /// Queues a chunk without its bytes: zeros, or a content that was written or has_checked().
  void submit_known(const RecordHeader& header, Done done);
  void check_reusable() { sink_.check_reusable(pipeline_); }
  /// For a whole chunk. Also true once this store has written it.
  bool has_checked(Hash hash) const;
  /// Where the sink has a whole chunk with that content, once this store has written or reused it.
  std::optional<RecordLocation> location_of(Hash hash) const;
  /// Queues the same write as `extent` of `source`. A raw record may get compressed on the way; no
  /// other is decoded.
  void submit_copy(RecordSource& source, const Extent& extent);
  /// The same for all of `chunks`.
  void copy_from(StoredChunks& chunks);

  /// Drops what has not yet begun.
  void cancel();
  bool has_failed() const { return tasks_.failed(); }
  void throw_if_failed() const { tasks_.throw_if_failed(); }
  /// Waits for all that was submitted, and returns every extent so far in index order.
  std::vector<Extent> drain();
  /// Waits likewise, and takes back all writes to streams from `first` on, here and downstream.
  /// Their contents stay in the sink, so writing those again costs little.
  void forget_streams_from(std::uint32_t first);
  /// The plain bytes, other than zeros, that needed no new payload.
  std::uint64_t reused_bytes() const { return reused_bytes_; }

 private:
  /// Gets the place of a content's record, or nothing if it was not written.
  using Then = std::function<void(std::optional<RecordLocation>)>;
  /// Makes a content's record in the buffer and writes it. It either throws, or sees to it that the
  /// Then runs.
  using WritePayload = std::function<void(BufferPool::Buffer, const Then&)>;
  using Key = std::pair<Hash, std::uint32_t>;

  struct Content {
    bool settled = false;
    std::optional<RecordLocation> location;
    std::vector<Then> waiting;
  };

  RecordHeader describe(const Chunk& chunk);
  WritePayload chunk_writer(const RecordHeader& header, Bytes plain);
  WritePayload copy_writer(RecordSource& source, const Extent& extent);
  void put(RecordHeader header, const Done& done, const WritePayload& write_payload);
  void put_in_background(const RecordHeader& header, Done done, WritePayload write_payload);
  void put_on_feeder(const RecordHeader& header, Done done, WritePayload write_payload);
  void copy_record(RecordSource& source, const Extent& extent, BufferPool::Buffer buffer,
                   const Then& then);
  void encode(RecordHeader header, Bytes plain, bool compress, BufferPool::Buffer buffer,
              const Then& then);
  void write_marker(RecordHeader header, const Then& then);
  void write(Bytes record, BufferPool::Buffer buffer, const Then& then);
  void settle(const Key& key, std::optional<RecordLocation> location);
  void when_settled(const Key& key, const Then& then);
  ChunkStore& chooser() { return downstream_.chooses_compression ? *downstream_.store : *this; }
  bool should_compress() const;
  BufferPool::Buffer acquire_buffer();

  Pipeline& pipeline_;
  RecordSink& sink_;
  const Compression compression_;
  const Downstream downstream_;
  Feeder* const feeder_ = nullptr;
  CompressionGovernor governor_;
  std::atomic<std::uint64_t> reused_bytes_ = 0;
  std::atomic<std::uint64_t> bytes_ahead_ = 0;
  mutable std::mutex mutex_;
  std::map<Key, Content> contents_;
  std::vector<Extent> extents_;
  TaskGroup tasks_;
};

}  // namespace ckpt
