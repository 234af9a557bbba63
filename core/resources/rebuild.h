#pragma once

#include "core/base/blockers.h"
#include "core/os/privileges.h"
#include "core/resources/job_resources.h"
#include "core/store/restore_options.h"

namespace ckpt {

/// What a restore expects of the job that was saved.
enum class Original {
  kIsGone,    ///< It would be a mistake if it were running on this host.
  kMayRun,    ///< The new job is a copy beside it.
  kIsFrozen,  ///< It will end if the new job runs.
};

/// What a restore has done to the saved paths.
struct FileChanges {
  std::vector<std::string> restored;
  std::vector<std::pair<std::string, std::string>> moved_aside;  ///< From where, to where.
};

/// What the kinds have to tell the user about a restore.
struct RebuildReport {
  std::uint64_t generation = 0;
  FileChanges files;
};

/// What the kinds know of one restore. All of it outlives their Rebuilds.
struct RestoreScope {
  Pipeline& pipeline;
  Snapshot& snapshot;  ///< Before a migration, it has only the manifest.
  const Manifest& manifest;
  const RestoreOptions& options;
  Original original;
  const Privileges& privileges;
  std::vector<Blocker>& warnings;
  RebuildReport& report;
  /// Whether another restore is about to use this PID.
  std::function<bool(pid_t)> is_reserved;
  /// Those of these directories that ckpt needs to stay as they are, and why.
  std::function<std::map<Path, std::string>(const std::set<Path>&)> reasons_to_keep;
};

/// The processes that CRIU has built. They are stopped.
struct BuiltJob {
  const std::vector<ProcessId>& processes;  ///< The top one first.
  const PidMap& pids;
  const Namespaces& namespaces;
};

/// One kind's share in one restore, with all that it has made for it. The steps come in this order,
/// and end at the first failure. Until keep(), destroying it puts everything back.
class Rebuild {
 public:
  virtual ~Rebuild() = default;

  /// Keeps other restores away from what check() is about to look at.
  virtual void reserve() {}
  /// Adds what is in the way. Changes nothing.
  virtual void check(Blockers& /*blockers*/) {}
  /// Makes what the job's namespaces are to find, before they exist.
  virtual void place(Namespaces::Plan& /*plan*/) {}
  /// Makes what belongs within them, and adds the descriptors that CRIU is to inherit.
  virtual void place_within(const Namespaces& /*namespaces*/, StandIns& /*stand_ins*/) {}
  /// Gives the processes what CRIU has left out.
  virtual void finish(const BuiltJob& /*job*/) {}
  /// The job's own threads are about to run. It may be called more than once.
  virtual void before_running() {}
  virtual void keep() {}
};

}  // namespace ckpt
