#include "core/pipeline/pipeline.h"

#include <fmt/core.h>

namespace ckpt {
namespace {

// Records that can wait at the sink while every worker is encoding another.
constexpr unsigned kQueuedRecords = 24;

}  // namespace

Bytes zero_chunk() {
  static const Mapping kZeros = Mapping::anonymous(kChunkBytesMax);
  return kZeros.bytes();
}

MutableBytes scratch_chunk() {
  thread_local const Mapping kScratch = Mapping::anonymous(kChunkBytesMax);
  return kScratch.bytes();
}

void read_now(RecordSource& source, RecordLocation location, MutableBytes into) {
  TaskGroup read;
  read.start();
  source.read(location, into, [&](const std::exception_ptr& failure) { read.finish(failure); });
  read.wait();
  read.throw_if_failed();
}

RecordLocation write_now(RecordSink& sink, Bytes record) {
  RecordLocation location;
  TaskGroup request;
  request.start();
  sink.write(record, [&](RecordLocation written, const std::exception_ptr& failure) {
    location = written;
    request.finish(failure);
  });
  request.wait();
  request.throw_if_failed();
  return location;
}

Error damaged_record(const RecordSource& source, RecordLocation location) {
  return damage(source.pack_name(location.pack),
                fmt::format("the record at byte {} fails its check", location.offset));
}

Pipeline::Pipeline(Monitor& monitor, unsigned threads, Cancellation cancellation)
    : monitor_(monitor),
      cancellation_(cancellation),
      records_(threads + kQueuedRecords, kRecordBytesMax),
      workers_(threads) {}

std::uint64_t Pipeline::buffer_bytes() const {
  // A record, a scratch chunk and the codec's planes for each worker.
  return (std::uint64_t{3} * threads() + kQueuedRecords) * kRecordBytesMax;
}

void Pipeline::run(TaskGroup& group, std::function<void()> task) {
  ++monitor_.gauges().tasks_queued;
  workers_.post(group, [this, task = std::move(task)] {
    --monitor_.gauges().tasks_queued;
    const Counted running(monitor_.gauges().tasks_running);
    task();
  });
}

void Pipeline::for_each(std::size_t count, const std::function<void(std::size_t)>& task) {
  TaskGroup group;
  WaitNotice notice("storage");
  for (std::size_t i = 0; i < count && !group.failed(); ++i) {
    do {
      cancellation_.throw_if_requested();
      notice.tick(i);
    } while (!group.wait_briefly(std::size_t{2} * threads()));
    run(group, [&task, i] { task(i); });
  }
  group.wait();
  group.throw_if_failed();
}

Bytes Pipeline::read_record(RecordSource& source, RecordLocation location) {
  thread_local const Mapping kScratch = Mapping::anonymous(kRecordBytesMax);
  const MutableBytes record = kScratch.bytes().first(location.bytes);
  const Counted waiting(monitor_.gauges().waiting_for_storage);
  read_now(source, location, record);

  return record;
}

void Pipeline::decode(const RecordSource& source, const Extent& extent, Bytes record,
                      MutableBytes plain, Check check) {
  const Clock::time_point start = Clock::now();
  if (!ChunkCodec::local().decode_record(record, extent.hash, plain, check)) {
    throw damaged_record(source, extent.record);
  }
  monitor_.trace().span(Stage::kCodec, "decode", start);
}

Bytes Pipeline::read_chunk(RecordSource& source, const Extent& extent) {
  if (extent.is_zero()) return zero_chunk().first(extent.length);
  const MutableBytes plain = scratch_chunk().first(extent.length);
  decode(source, extent, read_record(source, extent.record), plain);
  return plain;
}

}  // namespace ckpt
