#pragma once

#include "core/job/verbs/round.h"
#include "core/store/tending.h"

// All that the supervisor's policy reaches the world by. The command line, a node's agent and a
// member of a group each bring their own, and one thread uses them all.
namespace ckpt::supervisor {

/// What came of a Task. Each kind fills in the members that concern it.
struct Done {
  std::optional<Error> error;
  std::vector<Blocker> warnings;
  Duration time{0};
  std::optional<std::uint64_t> snapshot;  ///< That was written, or restored.
  std::vector<std::uint64_t> damaged;     ///< Those that a restore has passed over.
  pid_t pid = 0;                          ///< Of a restored job.
  CheckedParts checked;
  Prospects prospects;
};

/// Work that goes on beside the supervisor. Destroying it does not end it.
class Task {
 public:
  virtual ~Task() = default;
  /// Nothing while it runs. Once it has given its result, it is of no more use.
  virtual std::optional<Done> poll() = 0;
  /// Asks it to give up, and to undo what it has done. Only the first call counts.
  virtual void cancel() = 0;
};

/// Starts the work on one series. Saves, restores and recoveries report their own results to the
/// user.
class Crew {
 public:
  virtual ~Crew() = default;
  virtual std::unique_ptr<Task> tend(const Writer& writer, const Tending& tending) = 0;
  /// Finds out whether this host could save a job.
  virtual std::unique_ptr<Task> check_host() = 0;
  /// With `is_last`, it ends the job.
  virtual std::unique_ptr<Task> save(const Round& round, bool is_last) = 0;
  /// Null where the next save has no use for that.
  virtual std::unique_ptr<Task> check_parent() = 0;
  /// Brings back a job that a save has left paused.
  virtual std::unique_ptr<Task> recover(ProcessId job) = 0;
  /// From the first of `snapshots` that is whole, with the job's files. There is a `seat` if the
  /// job has other nodes.
  virtual std::unique_ptr<Task> restore(const std::vector<std::uint64_t>& snapshots,
                                        const std::optional<Seat>& seat) = 0;
};

/// A job that the supervisor starts and ends, and whose status it learns.
class Ward {
 public:
  virtual ~Ward() = default;
  /// What tells it from other jobs.
  virtual std::vector<std::string> command() const = 0;
  /// From nothing. Each of these two returns its top process.
  virtual ProcessId start() = 0;
  virtual ProcessId adopt(pid_t restored) = 0;
  /// Gives it the notice for which there will be no snapshot, so that it can end in its own way.
  virtual void pass_notice() = 0;
  /// Once its top process has ended: waits for its parts on other nodes, and calls `meanwhile` at
  /// each wake.
  virtual void await_other_parts(const std::function<void()>& /*meanwhile*/) {}
  /// Kills it unless it has ended, waits until nothing is left of it, and returns its status as a
  /// shell would.
  virtual int end() = 0;
  /// Whether the user has sent it the signal that `status` tells of.
  virtual bool was_told_to_end(int status) const = 0;
};

/// What the supervisor is told from outside.
struct Call {
  enum class Kind {
    kNotice,  ///< Take a last snapshot, and end the job.
    kQuit,    ///< End, and leave the job as it is.
    kDeath,   ///< A process of the job has died on another node.
  };

  Kind kind = Kind::kQuit;
  int signal = 0;     ///< That it came by, if it did.
  std::string death;  ///< As DeathWatch gives it.
};

class Bell {
 public:
  virtual ~Bell() = default;
  /// Returns at a call, and without one when a Task or a Ward may have ended, when one of
  /// `descriptors` can be read, or after `patience`.
  virtual std::optional<Call> wait(Duration patience, const std::vector<int>& descriptors) = 0;
};

}  // namespace ckpt::supervisor
