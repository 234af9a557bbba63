#pragma once

#include <optional>
#include <vector>

#include "core/engine/stream_engine.h"
#include "core/store/peer.h"
#include "core/pipeline/records.h"

namespace ckpt {

/// What `recover` needs to know should a command die, written before the step that makes it
/// matter. There is a journal exactly while a job is in ckpt's hands, or suspended. Only a
/// COMMIT is synced, since the job does not outlive the host either.
struct Journal {
  enum class Step {
    kPausing,    ///< The job is to run on.
    kSuspended,  ///< The job is to run on, when asked to.
    kEnding,     ///< The snapshot is durable, and the job is to end.
    kBuilding,   ///< CRIU is restoring: whatever exists is to end.
    kBuilt,      ///< The job, perhaps stopped by ckpt, is to run.
    kCommitted,  ///< The job has left, and is to stay frozen here until the peer says if it runs.
    kArrived,    ///< The job has come, and is to stay frozen until the peer says GO.
  };

  Step step = Step::kPausing;
  /// Names the journal: the job's top process, or the first process of its new PID namespace.
  pid_t root = 0;
  std::vector<ProcessId> processes;  ///< The top one first.
  std::vector<CudaProcess> cuda;
  GpuMap gpus;
  ProcessId criu;
  std::string id;  ///< Of the snapshot that has, or is getting, the GPU's state.
  /// Where this command creates that snapshot, and a spool for it.
  Path destination;
  Path spool;
  /// More places for its chunks, which `recover` was given.
  std::vector<Path> refuges;
  /// A finished snapshot that has the GPU's state.
  Path source;
  /// The snapshot's place, if that is not on this host.
  std::string remote;
  /// Where the job is migrating to, if it has a host; the migration is called `id`.
  PeerAddress peer;
  /// The record of the migration that is bringing the job here.
  Path arrival;
  bool disposable = false;  ///< The snapshot is of no use once the job runs.

  /// The journal that `pid` is part of, or of which it is to be the root.
  static std::optional<Journal> find(pid_t pid);
  static std::vector<Journal> all();

  pid_t top_process() const { return processes.empty() ? root : processes[0].pid; }
  /// Every location at which chunks may have been written.
  std::vector<Path> locations() const;

  void write() const;
  /// For CRIU's sockets and log.
  Path make_work_directory() const;
  /// Deletes all that the command made along the way, and then the journal. Only when the job runs
  /// or is gone: this may be its only state.
  void close(Storage& storage) const noexcept;

  /// Every process that it speaks of has ended.
  bool is_obsolete() const;
};

std::string serialize_journal(const Journal& journal);
std::optional<Journal> parse_journal(std::string_view text);

/// Keeps other ckpt commands away from some processes, for as long as it lives.
class JobLock {
 public:
  /// Refuses if another command has one of them.
  explicit JobLock(const std::vector<pid_t>& pids);
  static bool is_held(pid_t pid);

 private:
  std::vector<HostLock> locks_;
};

/// Closes the obsolete journals that no command is working on.
void sweep_journals(Storage& storage);

}  // namespace ckpt
