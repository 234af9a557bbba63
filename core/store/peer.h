#pragma once

#include "core/store/repository.h"
#include "core/store/restore_options.h"

// Another node, as a migration sees it.
namespace ckpt {

struct PeerAddress {
  std::string host;
  std::uint16_t port = 0;
  Path key_file;  ///< Empty for plain text.

  /// "tcp://HOST:PORT"
  std::string name() const {
    const bool bracketed = host.find(':') != std::string::npos;
    return "tcp://" + (bracketed ? "[" + host + "]" : host) + ":" + std::to_string(port);
  }
};

/// How a job is to be restored at the other node.
struct Arrival {
  std::string id;
  RestoreOptions options;
  Duration wait_for_gpu{0};
  std::vector<ErrorId> allowed;  ///< The differences that the user accepts.
};

/// For json_fields.h. The options that it leaves out are the target's to choose.
template <typename Visit>
void fields(Arrival& arrival, Visit visit) {
  visit("id", arrival.id);
  visit("clone", arrival.options.clone);
  visit("netns", arrival.options.network);
  visit("pidfile", arrival.options.pid_file);
  visit("stdout", arrival.options.redirections.standard_output);
  visit("stderr", arrival.options.redirections.standard_error);
  visit("gpus", arrival.options.gpus);
  visit("wait_gpu_ms", arrival.wait_for_gpu);
  visit("allow", arrival.allowed);
  visit("set", arrival.options.identity.values);
  visit("signal", arrival.options.identity.signal.number);
}

/// What the target calls the snapshots of migration `id`.
inline std::string arriving_snapshot(const std::string& id) { return "migration-" + id; }
inline std::string precopy_snapshot(const std::string& id) {
  return "migration-" + id + "-precopy";
}

/// Whether it is one of those two.
bool is_migration_snapshot(const std::string& name);

struct Decision {
  enum class State {
    kUnknown,  ///< The target has lost track of it.
    kRunning,  ///< The job was let run there.
    kAborted,  ///< It never ran there, and never will.
  };

  State state = State::kUnknown;
  pid_t pid = 0;
};

/// The steps of a migration at its target. Each may be repeated, by any thread.
class MigrationTarget {
 public:
  virtual ~MigrationTarget() = default;
  /// What would keep a job like this one from running there, if the original gives up its GPUs.
  virtual std::vector<Blocker> check(const Manifest& job, const Arrival& arrival) = 0;
  /// Puts chunks of the arriving snapshot, whose upload is under way, on the GPUs for prepare() to
  /// find. `extents` name their records, and `job` the GPUs of their streams. A server gives `job`
  /// the upload's packs. Returns whether it has put any there; that need not last.
  virtual bool fill(const Arrival& arrival, const Manifest& job,
                    std::span<const Extent> extents) = 0;
  /// Restores the arriving snapshot, and leaves the job frozen. Returning is the target's READY.
  virtual void prepare(const Arrival& arrival) = 0;
  /// Says GO, or ABORT. The first that the target records is final, and is what it answers.
  virtual Decision decide(const std::string& id, bool go) = 0;
  /// Deletes the snapshots of a migration, once the job runs at either end.
  virtual void forget(const std::string& id) = 0;
};

/// Where a server may keep a migration's snapshot instead of on its disk. Any thread may use it.
class ArrivalSpools {
 public:
  virtual ~ArrivalSpools() = default;
  /// Gives `name` a spool, if there is room and it is a migration's.
  /// `gpu_bytes` of its `bytes` need no more RAM when the job is restored.
  virtual void reserve(const std::string& name, std::uint64_t bytes, std::uint64_t gpu_bytes) = 0;
  /// The upload is over, whether it was committed or not.
  virtual void end_upload(const std::string& name) = 0;
  /// The spool that has that snapshot, or is getting it, if it has one.
  virtual std::optional<Path> find(const std::string& name) const = 0;
};

/// A `ckpt serve`. The two parts share their connections.
struct Peer {
  std::shared_ptr<Repository> snapshots;
  std::shared_ptr<MigrationTarget> migrations;
};

/// Where in its directory a server keeps what is not a snapshot.
inline Path server_state_in(const Path& directory) { return directory / ".ckpt-serve"; }
/// The LockFile that it holds while it runs.
inline Path server_lock_in(const Path& directory) { return server_state_in(directory) / "lock"; }

/// Whether `name` can be a snapshot's in a server's directory, and so cannot lead out of it.
bool is_snapshot_name(std::string_view name);
/// Whether it is 16 lower-case hex digits, as random_id() gives.
bool is_id(std::string_view id);

/// "HOST:PORT", with an IPv6 address in brackets.
std::optional<PeerAddress> parse_host_and_port(std::string_view text);

}  // namespace ckpt
