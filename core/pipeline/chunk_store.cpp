#include "core/pipeline/chunk_store.h"

#include <cerrno>

#include "core/codec/chunk_codec.h"

namespace ckpt {
namespace {

RecordHeader header_for_copy(const Extent& extent) {
  RecordHeader header = header_of(extent);
  if (extent.is_zero()) header.encoding = Encoding::kZero;
  return header;
}

// For a callback that a sink or a source may copy, and whose copies may outlive the buffer's pool:
// the one that runs can then give the buffer back for all.
std::shared_ptr<BufferPool::Buffer> for_all_copies(BufferPool::Buffer buffer) {
  return std::make_shared<BufferPool::Buffer>(std::move(buffer));
}

}  // namespace

ChunkStore::ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression)
    : ChunkStore(pipeline, sink, compression, Downstream()) {}

ChunkStore::ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression,
                       Downstream downstream)
    : pipeline_(pipeline),
      sink_(sink),
      compression_(compression),
      downstream_(downstream),
      governor_(pipeline.threads()) {}

ChunkStore::ChunkStore(Pipeline& pipeline, RecordSink& sink, Compression compression,
                       Feeder& feeder)
    : pipeline_(pipeline),
      sink_(sink),
      compression_(compression),
      feeder_(&feeder),
      governor_(pipeline.threads()) {}

void ChunkStore::submit(const Chunk& chunk, Done done) {
  pipeline_.run(tasks_, [this, chunk, done = std::move(done)] {
    if (feeder_ == nullptr) return void(store(chunk, done));
    const RecordHeader header = describe(chunk);
    put_on_feeder(header, done, chunk_writer(header, chunk.bytes));
  });
}

RecordHeader ChunkStore::store(const Chunk& chunk, const Done& done) {
  const RecordHeader header = describe(chunk);
  put(header, done, chunk_writer(header, chunk.bytes));
  return header;
}

RecordHeader ChunkStore::store_ahead(Bytes bytes) {
  const RecordHeader header = as_unplaced(describe({.bytes = bytes}));
  if (header.encoding != Encoding::kZero) put(header, nullptr, chunk_writer(header, bytes));
  return header;
}

void ChunkStore::refer(const RecordHeader& header) {
  const bool is_zero = header.encoding == Encoding::kZero;
  if (!is_zero && (sink_.has_checked(header.hash) || sink_.may_have(header.hash)))
    reused_bytes_ += header.length;
  const std::lock_guard lock(mutex_);
  extents_.push_back(
      extent_of(header, is_zero ? RecordLocation()
                                : contents_.at({header.hash, header.length}).location.value()));
}

bool ChunkStore::has_checked(Hash hash) const {
  return sink_.has_checked(hash) || location_of(hash).has_value();
}

std::optional<RecordLocation> ChunkStore::location_of(Hash hash) const {
  const std::lock_guard lock(mutex_);
  const auto entry = contents_.find({hash, kChunkBytesMax});
  return entry != contents_.end() ? entry->second.location : std::nullopt;
}

void ChunkStore::submit_encoded(const RecordHeader& header, MutableBytes record, Done done) {
  put_in_background(header, std::move(done),
                    [this, header, record](BufferPool::Buffer buffer, const Then& then) {
                      // zstd finds repeats, which the GPU does not look for.
                      if (header.encoding == Encoding::kRaw && chooser().should_compress())
                        return encode(header, record.subspan(sizeof header, header.length), true,
                                      std::move(buffer), then);
                      RecordHeader sealed = header;
                      write(seal_record(sealed, record), std::move(buffer), then);
                    });
}

void ChunkStore::submit_known(const RecordHeader& header, Done done) {
  put_in_background(header, std::move(done),
                    [](const BufferPool::Buffer& /*buffer*/, const Then& /*then*/) {
                      throw std::logic_error("a chunk that was left out is not in the snapshot");
                    });
}

void ChunkStore::put_in_background(const RecordHeader& header, Done done,
                                   WritePayload write_payload) {
  if (feeder_ != nullptr) return put_on_feeder(header, std::move(done), std::move(write_payload));
  pipeline_.run(tasks_, [this, header, done = std::move(done), writer = std::move(write_payload)] {
    put(header, done, writer);
  });
}

void ChunkStore::submit_copy(RecordSource& source, const Extent& extent) {
  put_in_background(header_for_copy(extent), nullptr, copy_writer(source, extent));
}

void ChunkStore::copy_from(StoredChunks& chunks) {
  pipeline_.for_each(chunks.extents.size(), [&](std::size_t i) {
    const Extent& extent = chunks.extents[i];
    put(header_for_copy(extent), nullptr, copy_writer(*chunks.records, extent));
    throw_if_failed();
  });
}

RecordHeader ChunkStore::describe(const Chunk& chunk) {
  const Clock::time_point start = Clock::now();
  RecordHeader header = describe_chunk(chunk.bytes);
  header.stream = chunk.stream;
  header.offset = chunk.offset;
  header.sequence = chunk.sequence;
  pipeline_.monitor().trace().span(Stage::kCodec, "hash", start);
  return header;
}

ChunkStore::WritePayload ChunkStore::chunk_writer(const RecordHeader& header, Bytes plain) {
  return [this, header, plain](BufferPool::Buffer buffer, const Then& then) {
    const bool will_stay_here =
        downstream_.chooses_compression && downstream_.store->sink_.may_have(header.hash);
    encode(header, plain, !will_stay_here && chooser().should_compress(), std::move(buffer), then);
  };
}

ChunkStore::WritePayload ChunkStore::copy_writer(RecordSource& source, const Extent& extent) {
  return [this, &source, extent](BufferPool::Buffer buffer, const Then& then) {
    const bool may_be_raw = extent.record.bytes > extent.length;
    if (may_be_raw && should_compress()) {
      encode(header_of(extent), pipeline_.read_chunk(source, extent), true, std::move(buffer),
             then);
    } else {
      copy_record(source, extent, std::move(buffer), then);
    }
  };
}

// The feeder waits for reuse() and for a buffer, and a worker then fills the buffer.
void ChunkStore::put_on_feeder(const RecordHeader& header, Done done, WritePayload write_payload) {
  if (header.encoding != Encoding::kZero && !tasks_.failed())
    sink_.look_ahead(header.hash, header.length);
  WritePayload on_worker = [this, write_payload = std::move(write_payload)](
                               BufferPool::Buffer buffer, const Then& then) {
    feeder_->run_on_worker(tasks_,
                           [this, write_payload, then, buffer = std::move(buffer)]() mutable {
                             try {
                               throw_if_failed();
                               write_payload(std::move(buffer), then);
                             } catch (...) {
                               tasks_.fail(std::current_exception());
                               then(std::nullopt);
                             }
                           });
  };
  feeder_->post(tasks_, [this, header, done = std::move(done), on_worker = std::move(on_worker)] {
    put(header, done, on_worker);
  });
}

// `write_payload` runs for the first chunk of a content that the sink lacks.
void ChunkStore::put(RecordHeader header, const Done& done, const WritePayload& write_payload) {
  tasks_.start();
  const Then finish = [this, header, done](std::optional<RecordLocation> location) {
    if (location) {
      const Extent extent = extent_of(header, *location);
      pipeline_.monitor().gauges().plain_bytes += header.length;
      if (downstream_.store != nullptr)
        downstream_.store->submit_copy(*downstream_.written, extent);
      const std::lock_guard lock(mutex_);
      if (!is_unplaced(header)) extents_.push_back(extent);
    }
    if (done) done(location.has_value());
    tasks_.finish();
  };
  if (header.encoding == Encoding::kZero) return write_marker(header, finish);

  const Key key{header.hash, header.length};
  std::unique_lock lock(mutex_);
  const bool is_first = contents_.try_emplace(key).second;
  lock.unlock();
  if (is_first) {
    const Then settle_and_finish = [this, key, finish](std::optional<RecordLocation> location) {
      settle(key, location);
      finish(location);
    };
    try {
      throw_if_failed();
      const std::optional<RecordLocation> existing = sink_.reuse(header.hash, header.length);
      if (!existing && is_unplaced(header)) bytes_ahead_ += header.length;
      if (!existing) return write_payload(acquire_buffer(), settle_and_finish);
      settle(key, existing);
    } catch (...) {
      tasks_.fail(std::current_exception());
      return settle_and_finish(std::nullopt);
    }
  }
  if (is_unplaced(header)) return finish(std::nullopt);
  reused_bytes_ += header.length;
  header.encoding = Encoding::kDuplicate;
  write_marker(header, [this, key, finish](std::optional<RecordLocation> marker) {
    marker ? when_settled(key, finish) : finish(std::nullopt);
  });
}

void ChunkStore::settle(const Key& key, std::optional<RecordLocation> location) {
  std::unique_lock lock(mutex_);
  const std::vector<Then> waiting = std::exchange(contents_.at(key), {true, location}).waiting;
  lock.unlock();
  for (const Then& then : waiting) then(location);
}

void ChunkStore::when_settled(const Key& key, const Then& then) {
  std::unique_lock lock(mutex_);
  Content& content = contents_.at(key);
  if (!content.settled) return content.waiting.push_back(then);
  lock.unlock();
  then(content.location);
}

bool ChunkStore::should_compress() const {
  if (compression_ != Compression::kAuto) return compression_ == Compression::kAlways;
  // Writing to memory takes the same cores as compressing, and less of their time.
  return !sink_.is_immediate() &&
         governor_.should_compress(pipeline_.monitor().gauges().tasks_queued > 0);
}

BufferPool::Buffer ChunkStore::acquire_buffer() {
  BufferPool& records = feeder_ != nullptr ? feeder_->records() : pipeline_.records();
  if (BufferPool::Buffer buffer = records.try_acquire()) return buffer;
  const Counted waiting(pipeline_.monitor().gauges().waiting_for_storage);
  return records.acquire();
}

void ChunkStore::encode(RecordHeader header, Bytes plain, bool compress, BufferPool::Buffer buffer,
                        const Then& then) {
  const Clock::time_point start = Clock::now();
  const Bytes record =
      ChunkCodec::local().encode_record(plain, compress, header, {buffer.get(), kRecordBytesMax});
  if (compress) chooser().governor_.on_compressed(record.size(), Clock::now() - start);
  pipeline_.monitor().trace().span(Stage::kCodec, compress ? "compress" : "copy", start);
  write(record, std::move(buffer), then);
}

void ChunkStore::copy_record(RecordSource& source, const Extent& extent, BufferPool::Buffer buffer,
                             const Then& then) {
  const MutableBytes record(buffer.get(), extent.record.bytes);
  source.read(extent.record, record,
              [this, &source, extent, record, then,
               held = for_all_copies(std::move(buffer))](std::exception_ptr failure) {
                if (!failure && holds_content(record, extent.hash, extent.length)) {
                  return write(restamp_record(record, header_of(extent)), std::move(*held), then);
                }
                held->reset();
                if (!failure)
                  failure = std::make_exception_ptr(damaged_record(source, extent.record));
                tasks_.fail(failure);
                then(std::nullopt);
              });
}

void ChunkStore::write_marker(RecordHeader header, const Then& then) {
  if (tasks_.failed()) return then(std::nullopt);
  if (!sink_.wants_markers()) return then(RecordLocation());
  header.payload_bytes = 0;
  BufferPool::Buffer buffer = acquire_buffer();
  const Bytes record = seal_record(header, {buffer.get(), kRecordBytesMax});
  write(record, std::move(buffer), then);
}

void ChunkStore::write(Bytes record, BufferPool::Buffer buffer, const Then& then) {
  governor_.on_sent(record.size(), Clock::now());
  const Counted waiting(pipeline_.monitor().gauges().waiting_for_storage);
  sink_.write(record, [this, then, size = record.size(), held = for_all_copies(std::move(buffer))](
                          RecordLocation location, const std::exception_ptr& failure) {
    held->reset();
    governor_.on_written(size, Clock::now());
    if (failure) tasks_.fail(failure);
    then(failure ? std::nullopt : std::optional(location));
  });
}

void ChunkStore::cancel() {
  tasks_.fail(std::make_exception_ptr(os_error("store a chunk", ECANCELED)));
}

std::vector<Extent> ChunkStore::drain() {
  tasks_.wait();
  throw_if_failed();
  const std::lock_guard lock(mutex_);
  sort_extents(extents_);
  return extents_;
}

void ChunkStore::forget_streams_from(std::uint32_t first) {
  for (ChunkStore* store = this; store != nullptr; store = store->downstream_.store) {
    store->drain();
    const std::lock_guard lock(store->mutex_);
    std::erase_if(store->extents_, [&](const Extent& extent) { return extent.stream >= first; });
  }
}

}  // namespace ckpt
