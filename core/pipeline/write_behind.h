#pragma once

#include <deque>

#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Lets a bounded amount of records wait in a spool in memory, so that a slow sink still has work
/// when its writers have none. A record goes to the spool only while the sink is busy, and moves on
/// only when the sink runs short of work. So a sink that keeps up costs no copy.
///
/// At every moment a written record is whole in the spool or in the sink, or in both, and so
/// outlives this process as RecordSink promises. The locations that it gives out are good only for
/// commit(), and it has no read_back().
class WriteBehind final : public SnapshotSink {
 public:
  /// `spool` must be in a directory, and holds up to `capacity` bytes. It may fail without harm.
  WriteBehind(Pipeline& pipeline, std::unique_ptr<SnapshotSink> sink,
              std::unique_ptr<SnapshotSink> spool, std::uint64_t capacity);
  /// Leaves what has not begun to move in the spool.
  ~WriteBehind() override;

  void write(Bytes record, Done done) override;
  void commit(Manifest& manifest, std::span<const Extent> extents) override;

  bool is_immediate() const override { return sink_->is_immediate(); }
  bool wants_markers() const override { return sink_->wants_markers(); }
  void check_reusable(Pipeline& pipeline) override { sink_->check_reusable(pipeline); }
  bool has_checked(Hash hash) const override { return sink_->has_checked(hash); }
  bool may_have(Hash hash) const override { return sink_->may_have(hash); }
  void look_ahead(Hash hash, std::uint32_t length) override { sink_->look_ahead(hash, length); }
  std::optional<RecordLocation> reuse(Hash hash, std::uint32_t length) override {
    return sink_->reuse(hash, length);
  }

 private:
  struct Spooled {
    RecordHeader header;
    RecordLocation in_spool;
    RecordLocation in_sink;  // once it has moved
  };

  void write_through(Bytes record, Done done);
  void write_to_spool(Bytes record, Done done);
  void start_moves();  // with the mutex held
  void move(Spooled& record);
  void end_move(Spooled& record, const std::exception_ptr& failure);

  Pipeline& pipeline_;
  const std::unique_ptr<SnapshotSink> sink_;
  const std::unique_ptr<SnapshotSink> spool_;
  const std::unique_ptr<RecordSource> spool_reader_;
  BufferPool buffers_;

  std::mutex mutex_;
  std::uint64_t capacity_;
  std::uint64_t bytes_in_spool_ = 0;
  std::size_t at_sink_ = 0;  // records that it is writing, or is about to
  std::deque<Spooled> spooled_;
  std::size_t next_to_move_ = 0;

  WorkerPool movers_;
  TaskGroup moves_;
};

}  // namespace ckpt
