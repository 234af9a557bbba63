#include "core/pipeline/chunk_store.h"

#include "core/codec/chunk_codec.h"

namespace ckpt {
namespace {

// With this much waiting at the sink, it stays busy for as long as a chunk takes to compress.
constexpr std::uint64_t kSinkBacklogBytes = 12 * kMiB;

}  // namespace

ChunkStore::ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression)
    : pipeline_(pipeline), sink_(sink), compression_(compression) {}

void ChunkStore::submit(const Chunk& chunk, Done done) {
  pipeline_.run(tasks_, [this, chunk, done = std::move(done)] { store(chunk, done); });
}

bool ChunkStore::should_compress() const {
  if (compression_ != Compression::kAuto) return compression_ == Compression::kAlways;
  // Compressing is free while the sink has a backlog, or while no other chunk wants a core.
  // Bytes that a worker is itself copying into the sink are no backlog: they use the same cores.
  const Monitor::Gauges& gauges = pipeline_.monitor().gauges();
  return minus_or_zero(bytes_at_sink_, bytes_in_calls_) >= kSinkBacklogBytes ||
         gauges.tasks_queued == 0;
}

BufferPool::Buffer ChunkStore::acquire_buffer() {
  if (BufferPool::Buffer buffer = pipeline_.records().try_acquire()) return buffer;
  const Counted waiting(pipeline_.monitor().gauges().waiting_for_storage);
  return pipeline_.records().acquire();
}

void ChunkStore::store(const Chunk& chunk, const Done& done) {
  Monitor& monitor = pipeline_.monitor();
  RecordHeader header{.stream = chunk.stream, .offset = chunk.offset, .sequence = chunk.sequence};
  BufferPool::Buffer buffer;
  Bytes record;
  try {
    tasks_.throw_if_failed();
    buffer = acquire_buffer();
    const Clock::time_point start = Clock::now();
    const bool compress = should_compress();
    record = ChunkCodec::local().encode_record(chunk.bytes, compress, header,
                                               {buffer.get(), kRecordBytesMax});
    monitor.trace().span(Stage::kCodec, compress ? "compress" : "hash", start);
  } catch (...) {
    tasks_.fail(std::current_exception());
    if (done) done(false);
    return;
  }

  tasks_.start();
  bytes_in_calls_ += record.size();
  bytes_at_sink_ += record.size();
  const Counted waiting(monitor.gauges().waiting_for_storage);
  sink_.write(record, [this, header, done, buffer = std::move(buffer)](
                          RecordLocation location, const std::exception_ptr& failure) mutable {
    buffer.reset();
    bytes_at_sink_ -= header.record_bytes();
    if (failure) {
      tasks_.fail(failure);
    } else {
      pipeline_.monitor().gauges().plain_bytes += header.length;
      const std::lock_guard lock(mutex_);
      extents_.push_back(extent_of(header, location));
    }
    if (done) done(failure == nullptr);
    tasks_.finish();
  });
  bytes_in_calls_ -= record.size();
}

void ChunkStore::copy_from(StoredChunks& chunks) {
  pipeline_.for_each(chunks.extents.size(), [&](std::size_t i) {
    const Extent& extent = chunks.extents[i];
    store({extent.stream, extent.offset, extent.sequence,
           pipeline_.read_chunk(*chunks.records, extent)});
    throw_if_failed();
  });
}

std::vector<Extent> ChunkStore::drain() {
  tasks_.wait();
  throw_if_failed();
  const std::lock_guard lock(mutex_);
  sort_extents(extents_);
  return extents_;
}

}  // namespace ckpt
