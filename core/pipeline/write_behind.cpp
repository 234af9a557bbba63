#include "core/pipeline/write_behind.h"

#include <cerrno>

namespace ckpt {
namespace {

// With this many records the sink has enough to do. The pipeline has buffers for a few more.
constexpr std::size_t kRecordsWhenBusy = 20;
// With fewer than this, the spool makes up the difference.
constexpr std::size_t kRecordsWanted = 16;
// Enough to copy, encrypt and free as fast as a disk writes.
constexpr unsigned kMovers = 4;

// In a location whose offset is a place in `spooled_`.
constexpr std::uint32_t kSpooledPack = UINT32_MAX;

}  // namespace

WriteBehind::WriteBehind(Pipeline& pipeline, std::unique_ptr<SnapshotSink> sink,
                         std::unique_ptr<SnapshotSink> spool, std::uint64_t capacity)
    : pipeline_(pipeline),
      sink_(std::move(sink)),
      spool_(std::move(spool)),
      spool_reader_(spool_->read_back()),
      buffers_(kRecordsWanted, kRecordBytesMax),
      capacity_(capacity),
      movers_(std::min(pipeline.threads(), kMovers)) {}

WriteBehind::~WriteBehind() {
  moves_.fail(std::make_exception_ptr(os_error("write a chunk", ECANCELED)));
}

void WriteBehind::write(Bytes record, Done done) {
  try {
    moves_.throw_if_failed();
  } catch (...) {
    return done({}, std::current_exception());
  }
  std::unique_lock lock(mutex_);
  // A run of zeros would otherwise crawl through a queue that the spool keeps full.
  const bool is_marker_behind =
      load<RecordHeader>(record).payload_bytes == 0 && next_to_move_ < spooled_.size();
  const bool waits = (at_sink_ >= kRecordsWhenBusy || is_marker_behind) &&
                     bytes_in_spool_ + record.size() <= capacity_;
  if (waits) bytes_in_spool_ += record.size();
  lock.unlock();
  waits ? write_to_spool(record, std::move(done)) : write_through(record, std::move(done));
}

void WriteBehind::write_through(Bytes record, Done done) {
  std::unique_lock lock(mutex_);
  ++at_sink_;
  lock.unlock();
  sink_->write(record, [this, done = std::move(done)](RecordLocation location,
                                                      const std::exception_ptr& failure) {
    if (failure) moves_.fail(failure);
    std::unique_lock relock(mutex_);
    --at_sink_;
    start_moves();
    relock.unlock();
    done(location, failure);
  });
}

void WriteBehind::write_to_spool(Bytes record, Done done) {
  spool_->write(record, [this, record, done = std::move(done)](RecordLocation location,
                                                               const std::exception_ptr& failure) {
    std::unique_lock lock(mutex_);
    if (failure) {
      capacity_ = 0;
      lock.unlock();
      return write_through(record, done);
    }
    const RecordLocation place{kSpooledPack, location.bytes, spooled_.size()};
    spooled_.push_back({load<RecordHeader>(record), location});
    start_moves();
    lock.unlock();
    done(place, nullptr);
  });
}

void WriteBehind::start_moves() {
  while (at_sink_ < kRecordsWanted && next_to_move_ < spooled_.size() && !moves_.failed()) {
    ++at_sink_;
    movers_.post(moves_, [this, &record = spooled_[next_to_move_++]] { move(record); });
  }
}

void WriteBehind::move(Spooled& record) {
  moves_.throw_if_failed();
  const auto buffer = std::make_shared<BufferPool::Buffer>(buffers_.acquire());
  const MutableBytes bytes(buffer->get(), record.in_spool.bytes);
  read_now(*spool_reader_, record.in_spool, bytes);
  const bool is_whole = record.header.payload_bytes == 0
                            ? parse_record_header(bytes).has_value()
                            : holds_content(bytes, record.header.hash, record.header.length);
  if (!is_whole) throw damaged_record(*spool_reader_, record.in_spool);
  moves_.start();
  sink_->write(bytes.first(record.header.record_bytes()),
               [this, &record, buffer](RecordLocation location, const std::exception_ptr& failure) {
                 buffer->reset();
                 record.in_sink = location;
                 end_move(record, failure);
               });
}

// Only now that the sink has the record may the spool lose it.
void WriteBehind::end_move(Spooled& record, const std::exception_ptr& failure) {
  if (!failure) {
    std::unique_lock lock(mutex_);
    --at_sink_;
    start_moves();
    lock.unlock();
    movers_.post(moves_, [this, &record] {
      spool_->discard(record.in_spool);
      const std::lock_guard relock(mutex_);
      bytes_in_spool_ -= record.header.record_bytes();
    });
  }
  moves_.finish(failure);
}

void WriteBehind::commit(Manifest& manifest, std::span<const Extent> extents) {
  {
    const Counted waiting(pipeline_.monitor().gauges().waiting_for_storage);
    WaitNotice notice("storage to take the GPU's state");
    while (!moves_.wait_briefly()) {
      pipeline_.cancellation().throw_if_requested();
      const std::lock_guard lock(mutex_);
      notice.tick(next_to_move_);
    }
  }
  moves_.throw_if_failed();
  std::vector<Extent> moved(extents.begin(), extents.end());
  for (Extent& extent : moved) {
    if (extent.record.pack == kSpooledPack)
      extent.record = spooled_.at(extent.record.offset).in_sink;
  }
  sink_->commit(manifest, moved);
}

}  // namespace ckpt
