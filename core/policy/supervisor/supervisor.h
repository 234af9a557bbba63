#pragma once

#include "core/policy/supervisor/surroundings.h"

// Who decides when a job is saved, and what it is continued from. See docs/supervisor.md.
namespace ckpt::supervisor {

/// What a notice does to a save that has paused the job already. One that has not gives way.
enum class AtNotice {
  /// It is finished, and the last snapshot builds on it. The job repeats none of its work.
  kSaveAgain,
  /// It becomes the last, unless it was all but over. The job ends sooner, but may repeat what it
  /// did while that snapshot was being written.
  kEndSoon,
};

struct Plan {
  std::optional<Duration> every;  ///< Without it, the job is saved only at a notice.
  unsigned keep = 2;
  Duration lease_term = kUsualLeaseTerm;
  bool is_fresh = false;  ///< Give up the job that the series has, if that is another.
  AtNotice at_notice = AtNotice::kSaveAgain;
  bool expects_notice = true;   ///< One that the job may get too, and before the supervisor.
  bool may_lack_files = false;  ///< See Round.
  std::optional<Invitation> invitation;  ///< To go with the lease.
};

/// Why a supervisor has ended. It has told the user.
struct Ending {
  enum class Kind {
    kJobEnded,        ///< By itself.
    kWasFinished,     ///< In an earlier run, and so it was not run.
    kSavedAtNotice,   ///< The job has ended, and the series can continue it.
    kNoLastSnapshot,  ///< There was a notice. See `error`.
    kQuit,            ///< At `call`.
    kFailed,          ///< See `error`.
  };

  Kind kind = Kind::kFailed;
  int status = 0;  ///< Of a Ward that has ended by itself.
  Call call;
  std::optional<Error> error;
  bool is_reported = false;  ///< `error` is that of a Task that reports its own.
};

/// Each of these three tells the user.
Ending was_finished();
Ending saved_at_notice();
Ending ending_before_job(const Call& call);

/// Continues the job from its series or starts it, and then saves it until it ends. If another
/// writer takes the series over, this copy of the job is killed.
Ending supervise(const Plan& plan, Crew& crew, Bell& bell, Ward& ward);

/// Saves a job that somebody else has started, now and then after each interval. Only a notice ends
/// the job. If the first save is refused for a mistake, that is the end.
Ending attend(const Plan& plan, Crew& crew, Bell& bell, ProcessId job);

}  // namespace ckpt::supervisor
