#pragma once

#include "core/job/capture/gpu_pause.h"
#include "core/job/capture/process_dump.h"
#include "core/job/capture/route.h"
#include "core/job/capture/staging.h"

namespace ckpt {

/// A job that has passed a verb's preflight, and what that found out.
struct CheckedJob {
  JobLock lock;
  Survey survey;
  DestinationFacts destination;
};

struct SavePlan {
  SnapshotRef destination;
  CreateOptions create;
  CaptureOptions capture;
  std::vector<KeyValue> labels;
  /// The job will not be released, so nothing can wait to be stored until it runs again.
  bool is_leaving = false;
  bool with_trial = false;    ///< capture() throws unless CRIU can restore what it has dumped.
  bool with_precopy = false;  ///< The caller will call precopy().
  std::string id = random_id();
  PeerAddress peer;  ///< The target of a migration, which a rollback must tell.
  /// Runs when all is written but the snapshot has no name yet, and may throw to prevent that.
  std::function<void()> before_commit;
  Vote vote;  ///< See CheckpointPlan.
};

/// One snapshot of a job, in phases that the caller steps through:
///
///   [precopy]  prepare  pause  capture  release  commit         close    the job runs on
///   [precopy]  prepare  pause  capture           commit  kill   close    the job ends
///              prepare  pause  capture  hold     commit  kill   close    it ends after all
///   [precopy]  prepare  pause  capture           commit  freeze          another host decides
///
/// From the first phase on there is a journal. If a phase throws, or the caller changes its mind
/// before the last, it must call abort(). Each phase says what is left if the worker dies within
/// it; journal/states.h says what `recover` then does. Use it from one thread.
class Save {
 public:
  /// Chooses the engine and the spool, and touches nothing. `context` must outlive it.
  Save(const Context& context, CheckedJob job, SavePlan plan);
  Save(const Save&) = delete;
  Save& operator=(const Save&) = delete;

  /// Sends what it can to a peer while the job runs. A death leaves what prepare() would.
  void precopy(MigrationTarget& target, const Arrival& arrival);
  /// Does all that needs no pause. A death leaves an unfinished snapshot, hidden, and an idle
  /// agent.
  void prepare();
  /// Waits for the job's consent, and frees its GPUs. A death leaves its CUDA calls blocked, and
  /// each chunk on the GPU, in the job, or in the spool or the destination.
  void pause();
  /// Freezes and dumps the processes. At a death CRIU lets them go by itself.
  void capture();
  /// After capture(): what the job held, and the manifest that commit() will write.
  const JobResources& frozen() const { return dump_->frozen(); }
  Manifest& manifest() { return manifest_; }
  /// Lets the job run on, and then stores what had stayed on the GPU or in RAM.
  void release();
  /// Whether the snapshot can be completed without the job's running on.
  bool can_hold() const { return !job_.survey.suspension && !gpu_->has_late_chunks(); }
  /// kStopped: as release(), but the job stays stopped and off its GPUs.
  void hold();
  /// The snapshot takes its name in one step, once it is durable, and an abort() then keeps it.
  /// Throws afterwards if release() could not make the job run.
  void commit();

  /// kEnding: kills the job while it is frozen, so that it cannot run past its snapshot.
  void kill();
  /// Deletes the spool, and last the journal. A job that was suspended gets its own back.
  void close();
  /// kCommitted: leaves the job stopped in a way that outlives ckpt, and returns its journal.
  Journal freeze();

  /// Brings the job back, and returns the error to report for `cause`.
  [[nodiscard]] Error abort(const Error& cause);

 private:
  void begin();
  void arm();
  void stop(const Cancellation& cancellation);
  void let_go();

  const Context& context_;
  CheckedJob job_;
  const SavePlan plan_;
  const std::uint64_t bytes_;
  const Compression compression_;
  const CaptureScope scope_;
  Journal journal_;
  Staging staging_;
  std::unique_ptr<Route> route_;
  std::unique_ptr<GpuPause> gpu_;
  std::optional<ProcessDump> dump_;
  std::optional<Shares<Capture>> captures_;
  std::vector<StreamInfo> gpu_streams_;
  Manifest manifest_;
  std::optional<Error> not_running_;
  bool is_stopped_ = false;
  bool has_killed_ = false;
};

}  // namespace ckpt
