#pragma once

#include <variant>

#include "core/container/setup.h"
#include "core/engine/device/side/filled_block.h"
#include "core/job/context.h"
#include "core/job/group/memo.h"
#include "core/job/kinds.h"
#include "core/job/preflight/gpu_placement.h"

namespace ckpt {

/// Where one restore builds its job, and all that it has made there. The steps come in this order.
/// Until keep(), destroying it puts everything back, once the job's processes have been ended.
class Site {
 public:
  virtual ~Site() = default;

  /// Keeps other restores away from the job's identity and files. A mere check leaves this out.
  void reserve();
  /// The preflight of a restore. Adds all that is in the way, except a lack of GPU memory, which a
  /// restore may wait out. Changes nothing.
  GpuPlacement check(Blockers& blockers);
  /// What was put on the GPUs for the job before this restore began.
  FilledBlocks& filled_blocks() { return filled_blocks_; }
  /// Whether the restore should also check the records of the snapshot that it has no use for.
  virtual bool has_time_to_verify() const { return true; }

  /// Makes the job's files, namespaces and logs, and notes in `journal` what names it.
  virtual void prepare(Journal& journal);
  /// What CRIU is to build, and in which namespaces. `directory` is private, and outlasts CRIU.
  virtual CriuRestore::Subject clear_way(const Path& directory) = 0;
  /// CRIU has built `tree`, and takes it down again if this throws.
  virtual void admit(const std::vector<pid_t>& tree, const Path& directory);
  /// Gives the journal's processes, which are stopped, what CRIU has left out.
  virtual void finish(const Journal& journal, const PidMap& pids);

  /// If so, the job runs none of its code in this restore, and its journal stays.
  virtual bool leaves_job_frozen() const { return false; }
  /// Whether `recover` may let the job run, once CRIU has built it.
  virtual bool can_do_without_worker() const { return !leaves_job_frozen(); }
  /// The job's own threads are about to run. It may be called more than once.
  virtual void before_running() { rebuilds_.each(&Rebuild::before_running); }
  /// For how long that may show no progress.
  virtual Duration silence() const { return Duration(0); }
  /// Tells whoever waits for the job that it is there. The last step that can fail.
  virtual void announce(Journal& journal);
  void keep();

 protected:
  /// Keeps the references. `kinds` are those that the job has to get from this site.
  Site(const Context& context, Snapshot& snapshot, RestoreOptions options, Original original,
       std::vector<const kinds::Kind*> kinds);

  virtual void check_site(Blockers& /*blockers*/) {}
  virtual std::size_t nodes() const { return 1; }
  /// The process that the journal goes by until the job's own exist, if that is not its top one.
  virtual pid_t stand_in_root() const { return namespaces_.init(); }

  const Context& context_;
  const Manifest& manifest_;
  const RestoreOptions options_;
  const std::vector<const kinds::Kind*> kinds_;
  RebuildReport report_;
  const RestoreScope scope_;
  std::optional<HostLock> identity_lock_;
  Namespaces::Plan plan_;
  Namespaces namespaces_;
  std::optional<JobLock> old_pids_lock_;
  std::optional<JobLock> new_pids_lock_;
  StandIns stand_ins_;
  Shares<Rebuild> rebuilds_;
  FilledBlocks filled_blocks_;
};

/// `ckpt restore`. A container gets the very root and mounts that it had.
struct ThisHost {};

/// The target of the migration that has this record.
struct Arriving {
  Path record;
  int filled_blocks = -1;  ///< The outlet of a BlockQueue, if there is one.
};

/// A container that a runtime has made ready, as one node of a job on several.
struct SeatedContainer {
  ContainerSetup setup;
  Seat seat;
  Path bundle;  ///< runc shows the root elsewhere during a restore.
};

/// The third is a container that a runtime has made ready, and the fourth is this host as one node
/// of a job on several.
using SiteChoice = std::variant<ThisHost, Arriving, ContainerSetup, Seat, SeatedContainer>;

/// `context` and `snapshot` must outlive it. For check() alone, the snapshot needs only a manifest
/// if the job has no shared or saved files.
std::unique_ptr<Site> make_site(const Context& context, Snapshot& snapshot, RestoreOptions options,
                                const SiteChoice& choice);

}  // namespace ckpt
