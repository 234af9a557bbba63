#pragma once

#include <functional>
#include <set>

#include "core/criu/late_plan.h"
#include "core/criu/stand_ins.h"
#include "core/criu/tcp.h"
#include "core/criu/thread_probe.h"
#include "core/os/namespaces.h"
#include "core/os/procfs.h"
#include "core/pipeline/chunk_store.h"

// CRIU writes a process's pages one after another, and reports their addresses last. To cut them
// into chunks by address, ckpt lets them wait in pipes until then, by reference. Pages for which
// there are no pipes left are cut by their position, and so seldom match an earlier snapshot.
//
// The kernel goes on delivering between the job's own sockets while CRIU reads them. If the two
// ends of a connection then disagree, ckpt lets the job run and dumps it again.
//
// Before a restore, ckpt edits CRIU's images. It closes connections to the outside, gives the job
// its own session, starts periodic timers again, and has descriptors that were in flight sent from
// the right process. If the job is in a PID namespace that ckpt made, CRIU runs inside that, and
// the snapshot has the PIDs that the job sees.
namespace ckpt {

/// One dump of a process tree. CRIU never ends the job: however this object goes away, or if we
/// die, the job is let go and runs on.
class CriuDump {
 public:
  struct Subject {
    pid_t root = 0;
    bool keeps_connections = false;
    std::set<std::string> external;  ///< What to leave alone, by CRIU's names.
    bool is_container = false;       ///< CRIU then stays in our namespaces, and saves the job's.
    LatePlan late;                   ///< With any bytes, the job must be released and run on.
  };

  struct Trial {
    const Manifest& manifest;
    PidMap pids;                   ///< Of the frozen job's processes.
    const Namespaces& namespaces;  ///< From make_trial_namespaces, with `scratch`.
    Path scratch;
    Path directory;  ///< Private, for CRIU's sockets and log.
    StandIns stand_ins;
    std::vector<std::string> container_options;  ///< As for a restore.
    bool sets_clock = true;                      ///< That takes CAP_SYS_TIME.
  };

  virtual ~CriuDump() = default;

  virtual ProcessId process() const = 0;
  /// Throws if CRIU cannot run on this host.
  virtual void wait_until_ready() = 0;
  /// Freezes the job, and starts to store CRIU's files as new streams at the end of `streams`.
  /// Returns once CRIU has seen all of the job. `store` must outlive this object.
  virtual void freeze(ChunkStore& store, std::vector<StreamInfo>& streams) = 0;
  /// What the job's threads said when freeze() asked them.
  virtual ProbedThreads probed_threads() const = 0;
  /// What the job's inotify and fanotify descriptors watch, and CRIU will look for by name.
  virtual std::set<std::string> watched_paths() const = 0;
  /// Where freeze() found the job's TCP connections. Call it before drain().
  virtual std::map<std::uint64_t, TcpPosition> tcp_positions() const = 0;
  /// See Namespaces::for_trial. Any thread may call this. If it `is_early`, CRIU also learns the
  /// kernel's features there, and so spares the trial that time.
  virtual Namespaces make_trial_namespaces(pid_t root, const std::set<pid_t>& pids,
                                           const Path& scratch, bool is_early) = 0;
  /// Builds a copy of the frozen job without its bulk memory, and ends it before any of its code
  /// has run. Throws if CRIU cannot, or if the real job would not fit within its memory limit. Ends
  /// the namespaces too, and leaves their init to be reaped.
  virtual void try_restore(const Trial& trial) = 0;
  /// Returns once the job's writes can no longer change what is stored, and gives the `streams`
  /// that freeze() added their sizes. The job stays frozen.
  virtual void drain(std::vector<StreamInfo>& streams) = 0;
  /// Thaws the job, and waits for CRIU to end.
  virtual void release() = 0;
  /// Gives freeze()'s store what has waited in RAM under the subject's LatePlan, and frees that.
  virtual void store_late() = 0;
};

/// One rebuilding of a snapshot's process tree, which it leaves stopped. CRIU gets no byte that has
/// not passed its check. The caller must be a subreaper with no other children: until run() has
/// succeeded, destroying this kills and reaps them all.
class CriuRestore {
 public:
  struct Subject {
    Snapshot& snapshot;
    const Namespaces& namespaces;
    StandIns stand_ins;
    std::size_t read_ahead_bytes = 0;
    std::vector<std::string> container_options;
    std::function<void(pid_t)> on_namespaces;  ///< Gets a container's first process.
    std::optional<Path> network;               ///< A container's own, which CRIU has it join.
    NewAddresses addresses;
  };

  virtual ~CriuRestore() = default;

  virtual ProcessId process() const = 0;
  /// Calls `on_built` when the processes exist and have their memory; if it throws, or we die
  /// before then, CRIU takes them down again.
  virtual void run(const std::function<void(const PidMap&)>& on_built) = 0;
};

/// CRIU, as the verbs use it. Any thread may. Each call refuses if it is missing or older than 4.0.
class Criu {
 public:
  virtual ~Criu() = default;

  /// Starts to look for the program, so that the first other call need not wait for that.
  virtual void find_in_background() = 0;
  virtual std::string version() = 0;
  /// Refuses unless CRIU finds that this kernel has what it needs.
  virtual void check_kernel() = 0;
  /// Refuses if it cannot dump TCP and UDP sockets on this kernel.
  virtual void check_dumps_sockets() = 0;

  /// CRIU gets ready in the background, and does not touch the job before freeze(). `directory` is
  /// private and empty, for its sockets and log.
  virtual std::unique_ptr<CriuDump> start_dump(Pipeline& pipeline, const Path& directory,
                                               const CriuDump::Subject& subject) = 0;
  /// Also starts to read CRIU's files.
  virtual std::unique_ptr<CriuRestore> start_restore(Pipeline& pipeline, const Path& directory,
                                                     const CriuRestore::Subject& subject) = 0;
  /// Throws if CriuDump::try_restore could not be used here on the job of `root`.
  virtual void check_makes_trials(pid_t root) = 0;
};

/// The CRIU that was installed with ckpt, else the system's. Never ckpt's own stand-in.
Path usual_criu();

/// `chosen` if given, else the CRIU that was installed with ckpt, else the system's.
std::unique_ptr<Criu> installed_criu(std::optional<Path> chosen);

}  // namespace ckpt
