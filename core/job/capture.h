#pragma once

#include "core/job/journal.h"
#include "core/job/survey.h"
#include "core/process/criu_dump.h"

// The steps that `save` and `migrate` share: from a running job to a frozen one, stored whole.
namespace ckpt {

/// A job that is about to be captured. Other commands stay away from it for as long as this lives.
class Capture {
 public:
  /// Adds what is in the way, without touching the job.
  Capture(const Context& context, pid_t pid, Blockers& blockers);

  std::uint64_t expected_bytes() const { return expected_bytes_; }
  const Survey& survey() const { return survey_; }

  /// Chooses the engine, and returns the journal, not yet written, of a snapshot called `id`.
  Journal& begin(const std::string& id);
  /// A directory that takes the whole capture faster than a destination would, if there is one.
  std::optional<Path> find_fast_spool() const { return fast_spool_for(expected_bytes_); }
  /// The same, or failing that one on disk. Refuses if there is none.
  Path require_spool(bool for_gpu_only) const;

 private:
  friend class FrozenJob;

  std::optional<Path> fast_spool_for(std::uint64_t bytes) const;
  bool has_room(const Path& spool, std::uint64_t bytes) const;

  const Context& context_;
  Survey survey_;
  std::optional<JobLock> lock_;
  CriuProgram criu_;
  std::uint64_t expected_bytes_ = 0;
  bool streaming_ = false;
  Journal journal_;
};

/// A job that CRIU holds, with its state in a store and its GPU free. Destroying this lets its
/// processes go, and no more: run_or_roll_back does the rest.
class FrozenJob {
 public:
  /// The GPU's state goes through `store` to `first`, which is on this host. So does the job's own
  /// memory, unless it is given another store: until the job runs again, that needs no safe copy.
  /// All must outlive this.
  FrozenJob(Capture& capture, SnapshotWriter& first, ChunkStore& store,
            ChunkStore* for_host_memory = nullptr);

  Manifest& manifest() { return manifest_; }
  /// Waits until all of them are written.
  StoredChunks& chunks();

  /// Lets the job run on. Returns why it does not, if that is no fault of the snapshot.
  std::optional<Error> go_on();
  /// Hands the job from CRIU to SIGSTOP, which outlives ckpt.
  void stop();
  /// Kills it before it can run past its snapshot.
  void kill();
  void report_pause() const;

 private:
  void start_criu();
  void choose_engine();
  void dump_processes(std::vector<StreamInfo>& streams);
  void describe(std::vector<StreamInfo> streams);

  Capture& capture_;
  const Context& context_;
  Survey& survey_;
  Journal& journal_;
  ChunkStore& store_;
  ChunkStore& host_store_;
  SnapshotWriter& first_;
  Manifest manifest_;
  StoredChunks chunks_;
  Clock::time_point paused_at_;
  GpuJob gpu_;
  std::optional<CriuDump> dump_;
};

/// The manifest that a snapshot of the job would have, as far as that can be told while it runs.
Manifest describe_running_job(const Context& context, const Survey& survey);

/// Nothing, on a spool in memory, where it would only lengthen the pause.
Compression spool_compression(const Context& context, const SnapshotWriter& spool);

}  // namespace ckpt
