#pragma once

#include "core/job/capture.h"
#include "core/criu/dump.h"

namespace ckpt {

/// A job that CRIU holds, with its state in a store and its GPU free. Destroying this lets its
/// processes go, and no more: run_or_roll_back does the rest.
class FrozenJob {
 public:
  /// The GPU's state goes through `store` to `first`, which is on this host. The job's own memory
  /// goes to `host_store`, which may be another: until the job runs again, it needs no safe copy.
  /// All must outlive this.
  FrozenJob(const Context& context, Capture& capture, SnapshotWriter& first, ChunkStore& store,
            ChunkStore& host_store);

  Manifest& manifest() { return manifest_; }
  /// Waits until all of them are written.
  StoredChunks& chunks();
  /// Commits the snapshot that `store` is writing to `sink`, and reports its sizes.
  void commit(SnapshotSink& sink, ChunkStore& store);

  /// Lets the job run on. Returns why it does not, if that is no fault of the snapshot.
  std::optional<Error> go_on();
  /// Hands the job from CRIU to SIGSTOP, which outlives ckpt.
  void stop();
  /// Kills it before it can run past its snapshot.
  void kill();
  void report_pause() const;

 private:
  bool is_leaving() const { return &host_store_ != &store_; }
  void start_criu();
  void choose_engine();
  void dump_processes(std::vector<StreamInfo>& streams);
  void describe(std::vector<StreamInfo> streams);

  const Context& context_;
  const CriuProgram& criu_;
  Survey& survey_;
  Journal& journal_;
  ChunkStore& store_;
  ChunkStore& host_store_;
  SnapshotWriter& first_;
  bool streaming_;
  Manifest manifest_;
  StoredChunks chunks_;
  Clock::time_point paused_at_;
  GpuJob gpu_;
  std::optional<CriuDump> dump_;
};

}  // namespace ckpt
