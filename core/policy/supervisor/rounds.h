#pragma once

#include "core/policy/supervisor/supervisor.h"
#include "core/policy/supervisor/vigil.h"

namespace ckpt::supervisor {

/// How often a job is tried that a save has left paused.
inline constexpr Duration kRecoveryInterval = std::chrono::seconds(5);

inline bool leaves_job_paused(const Done& done) {
  return done.error && done.error->outcome() == Outcome::kPaused;
}

/// The saves of one running job. What is to become of the job is for the caller to decide.
class Rounds {
 public:
  /// Keeps the references.
  Rounds(const Plan& plan, Crew& crew, Vigil& vigil, ProcessId job)
      : plan_(plan), crew_(crew), vigil_(vigil), job_(job) {}

  /// Until the next save is due, or there is news.
  void pass_interval();
  /// One after which the job runs on, unless a notice comes meanwhile.
  Done save();
  /// After a notice: makes sure of a last snapshot, or returns why there is none. The job may still
  /// run even so, if the last one is that of save().
  std::optional<Error> save_last();

  /// A save has left the job so, and it has not been recovered since.
  bool is_paused() const { return is_paused_; }
  /// Whether the newest snapshot is the last.
  bool has_last() const { return has_last_; }

 private:
  Done take_round(bool is_last);
  Done recover();
  bool does_as_last(const Done& round) const;

  const Plan& plan_;
  Crew& crew_;
  Vigil& vigil_;
  const ProcessId job_;
  Clock::time_point newest_pause_;
  bool is_paused_ = false;
  bool has_last_ = false;
  CheckedParts checked_;
  std::optional<Duration> check_time_;
};

}  // namespace ckpt::supervisor
