#pragma once

#include <optional>
#include <vector>

#include "core/gpu/cuda_process.h"
#include "core/job/journal/states.h"
#include "core/os/state_directory.h"
#include "core/store/drafts.h"
#include "core/store/peer.h"

namespace ckpt {

/// What `recover` needs to know should a command die, written before the step that makes it
/// matter. There is a journal exactly while a command is changing a job, or the job is suspended.
struct Journal {
  JobState state = JobState::kPausing;  ///< Changed only by JournalStore::advance.
  /// Names the journal: the job's top process, the first process of its new PID namespace, or
  /// the command that is restoring it as a container.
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
  std::vector<Path> rescue_spools;
  /// A finished snapshot that has the GPU's state.
  Path source;
  /// The snapshot's address, if that is not on this host.
  std::string remote;
  /// Where the job is migrating to, if it has a host; the migration is called `id`.
  PeerAddress peer;
  /// The record of the migration that is bringing the job here.
  Path arrival;
  bool disposable = false;         ///< The snapshot is of no use once the job runs.
  std::vector<ProcessId> stopped;  ///< Those that were stopped before ckpt came, and stay so.
  std::vector<Path> freezers;      ///< The cgroups that may have it frozen: see freeze_job().
  std::uint64_t key_id = 0;        ///< Drafts::key_id() of the command that writes chunks.
  /// While a job that is suspended to `source` is being saved, the id of that disposable snapshot.
  std::string suspension;

  /// That of the command that began it. Empty on the host, and in a journal of an earlier release.
  std::string namespace_tag = pid_namespace_tag();
  /// Of the kernel whose tag that is. A sandbox or a virtual machine may share the state directory.
  std::string boot;

  /// The host's count of out-of-memory kills when this process began the command. Not stored.
  std::uint64_t earlier_memory_kills = 0;

  pid_t top_process() const { return processes.empty() ? root : processes[0].pid; }
  /// Every location at which chunks may have been written.
  std::vector<Path> locations() const;
  /// Every process that it speaks of has ended.
  bool is_obsolete() const;
  /// It is or may be of another PID namespace, whose processes only seem to have ended.
  bool is_foreign() const;
  /// A command is at work on it, in whatever PID namespace.
  bool is_locked() const;
  /// A process of it lives, or a command is at work on it.
  bool is_in_force() const;
};

std::string serialize_journal(const Journal& journal);
std::optional<Journal> parse_journal(std::string_view text);

/// This host's journals, in the state directory. Any thread may use it.
class JournalStore {
 public:
  virtual ~JournalStore() = default;

  /// The journal that `pid` is part of, or of which it is to be the root.
  std::optional<Journal> find(pid_t pid) const;
  std::vector<Journal> all() const;

  /// Replaces the stored one, whole or not at all.
  virtual void write(const Journal& journal);
  /// Writes it in its `next` state, which the table must allow. If this throws, it is unchanged.
  void advance(Journal& journal, JobState next);
  /// Deletes all that the command made along the way, and then the journal. Only when the job runs
  /// or is gone: this may be its only state.
  virtual void close(const Journal& journal, Drafts& drafts) noexcept;
  /// Deletes what a command on a suspended job has made, and puts the job's journal back.
  void revert(const Journal& journal, const Journal& suspension, Drafts& drafts);
  /// Closes the obsolete journals that no command is working on. On the host, that includes those
  /// of containers that have ended.
  void sweep(Drafts& drafts);

  /// An empty directory for CRIU's sockets and log, which goes with the journal.
  Path make_work_directory(const Journal& journal) const;
  /// Ends what a restore has built before the journal could name it, if there is any.
  void end_unnamed_processes(const Journal& journal) const;
};

/// Keeps other ckpt commands away from some processes, for as long as it lives.
class JobLock {
 public:
  /// Refuses if another command has one of them.
  explicit JobLock(const std::vector<pid_t>& pids);
  static bool is_held(pid_t pid);

 private:
  std::vector<HostLock> locks_;
};

}  // namespace ckpt
