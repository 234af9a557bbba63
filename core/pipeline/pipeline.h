#pragma once

#include <functional>

#include "core/codec/chunk_codec.h"
#include "core/pipeline/buffer_pool.h"
#include "core/pipeline/monitor.h"
#include "core/pipeline/records.h"
#include "core/pipeline/task_group.h"
#include "core/pipeline/worker_pool.h"

namespace ckpt {

/// kChunkBytesMax zeros, which take no memory.
Bytes zero_chunk();
/// kChunkBytesMax of memory that belongs to the calling thread. Pipeline::read_chunk uses it too.
MutableBytes scratch_chunk();

/// As RecordSource::read, but waits, and throws.
void read_now(RecordSource& source, RecordLocation location, MutableBytes into);
/// The same for RecordSink::write.
RecordLocation write_now(RecordSink& sink, Bytes record);

/// The record at `location` is not what was written.
Error damaged_record(const RecordSource& source, RecordLocation location);

/// What all the streams of one command share: the codec's threads and the record buffers.
/// ChunkStore moves chunks into a sink with them, and StreamLoader out of a source.
class Pipeline {
 public:
  Pipeline(Monitor& monitor, unsigned threads, Cancellation cancellation = {});

  Monitor& monitor() { return monitor_; }
  /// The command's, for every wait of its streams.
  const Cancellation& cancellation() const { return cancellation_; }
  unsigned threads() const { return workers_.size(); }
  /// See WorkerPool. The workers start all I/O, so the buffers are first touched there too.
  void confine_to(const cpu_set_t& cpus) { workers_.confine_to(cpus); }
  /// Buffers of kRecordBytesMax, for records on their way to a sink.
  BufferPool& records() { return records_; }

  /// The most memory that those and the workers take.
  std::uint64_t buffer_bytes() const;

  /// Runs `task` on a worker as part of `group`, which gets its exception.
  void run(TaskGroup& group, std::function<void()> task);
  /// Runs `task(i)` for each i below `count` on the workers, and waits. Stops early, and throws,
  /// at the first failure or an interruption.
  void for_each(std::size_t count, const std::function<void(std::size_t)>& task);

  /// Reads a record and waits for it. The view is valid until this thread's next read.
  Bytes read_record(RecordSource& source, RecordLocation location);
  /// Decodes `extent`'s `record` into `plain`, or throws a kDamaged error that names the pack.
  void decode(const RecordSource& source, const Extent& extent, Bytes record, MutableBytes plain,
              Check check = Check::kEveryByte);
  /// An extent's checked bytes, valid until this thread's next read.
  Bytes read_chunk(RecordSource& source, const Extent& extent);

 private:
  Monitor& monitor_;
  const Cancellation cancellation_;
  BufferPool records_;
  WorkerPool workers_;
};

}  // namespace ckpt
