#include "core/pipeline/chunk_store.h"

#include "core/codec/chunk_codec.h"

namespace ckpt {

ChunkStore::ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression)
    : pipeline_(pipeline), sink_(sink), compression_(compression), governor_(pipeline.threads()) {}

void ChunkStore::submit(const Chunk& chunk, Done done) {
  pipeline_.run(tasks_, [this, chunk, done = std::move(done)] { store(chunk, done); });
}

bool ChunkStore::should_compress() const {
  if (compression_ != Compression::kAuto) return compression_ == Compression::kAlways;
  // Writing to memory takes the same cores as compressing, and less of their time.
  return !sink_.is_immediate() &&
         governor_.should_compress(pipeline_.monitor().gauges().tasks_queued > 0);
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
    if (compress && header.payload_bytes > 0)
      governor_.on_compressed(record.size(), Clock::now() - start);
    monitor.trace().span(Stage::kCodec, compress ? "compress" : "hash", start);
  } catch (...) {
    tasks_.fail(std::current_exception());
    if (done) done(false);
    return;
  }

  tasks_.start();
  governor_.on_sent(record.size(), Clock::now());
  const Counted waiting(monitor.gauges().waiting_for_storage);
  sink_.write(record, [this, header, done, buffer = std::move(buffer)](
                          RecordLocation location, const std::exception_ptr& failure) mutable {
    buffer.reset();
    governor_.on_written(header.record_bytes(), Clock::now());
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
