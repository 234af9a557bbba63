#include "core/policy/supervisor/rounds.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"

namespace ckpt::supervisor {
namespace {

constexpr int kLastTriesMax = 3;

// Another try costs less than the job's progress, unless it would only wait as long again.
bool may_pass(const Done& failed) {
  // What was in the way may have been a short-lived child's, whatever it was.
  constexpr Duration kQuick = std::chrono::seconds(2);
  if (failed.error->outcome() == Outcome::kRefused && failed.time < kQuick) return true;
  constexpr std::array kIds = {ErrorId::kJobChanged,   ErrorId::kCriuFailed,
                               ErrorId::kTrialFailed,  ErrorId::kInterrupted,
                               ErrorId::kWorkerKilled, ErrorId::kUploadLost,
                               ErrorId::kJobDied,      ErrorId::kUnreadDatagrams,
                               ErrorId::kQueuedEvents, ErrorId::kUnacceptedConnection};
  return std::ranges::count(kIds, failed.error->id()) > 0;
}

}  // namespace

// The next save's parent is checked meanwhile. A disk can spoil a record without a trace in its
// file's times, so the check comes as late as it can: it is timed to end with the interval.
void Rounds::pass_interval() {
  if (is_paused_)
    return vigil_.rest(Clock::now() +
                       std::min(plan_.every.value_or(Duration::max()), kRecoveryInterval));
  if (!plan_.every) return vigil_.rest(Clock::time_point::max());
  const Clock::time_point end = Clock::now() + *plan_.every;
  for (bool is_due = vigil_.newest().has_value(); is_due;) {
    vigil_.rest(end - check_time_.value_or(Duration(0)));
    const std::unique_ptr<Task> check = vigil_.has_news() ? nullptr : crew_.check_parent();
    if (!check) break;
    Done done = vigil_.await_unless_news(*check);
    // The rest of a check that was cut short would take longer than writing all anew.
    if (vigil_.has_news() && plan_.at_notice == AtNotice::kEndSoon) return;
    checked_ = std::move(done.checked);
    log::detail(done.error ? fmt::format("the parent was not checked: {}", done.error->what())
                           : fmt::format("checked the parent in {} ms", done.time.count()));
    // The round then does the checking, and reports what is still wrong.
    if (checked_.empty()) break;
    check_time_ = done.time;
    // One that was much quicker than expected would be stale by the end.
    is_due = end - Clock::now() > 2 * done.time + std::chrono::seconds(1);
  }
  vigil_.rest(end);
}

Done Rounds::recover() {
  const std::unique_ptr<Task> task = crew_.recover(job_);
  Done done = vigil_.await(*task, [&] {
    if (vigil_.call() && vigil_.call()->kind == Call::Kind::kQuit) task->cancel();
  });
  is_paused_ = leaves_job_paused(done);
  return done;
}

Done Rounds::save() {
  if (is_paused_) {
    Done done = recover();
    if (is_paused_ || vigil_.has_news()) return done;
  }
  Done done = take_round(false);
  // Until a check has been timed, reading a snapshot is taken to last as long as writing it.
  if (!done.error) check_time_ = check_time_.value_or(done.time);
  has_last_ = has_last_ || does_as_last(done);
  return done;
}

// For a round that has let the job run on.
bool Rounds::does_as_last(const Done& round) const {
  constexpr Duration kMoment(50);
  if (round.error || plan_.at_notice != AtNotice::kEndSoon || !vigil_.call() ||
      vigil_.call()->kind != Call::Kind::kNotice)
    return false;
  // Such a file has moved on with the job, and a restore would refuse it.
  if (std::ranges::count(round.warnings, ErrorId::kFileNotSaved, &Blocker::id) > 0) return false;
  // A second save keeps more of the job's work, and is worth a short wait for this one. What came
  // before the pause is no measure of short, since a hook may take minutes.
  const Clock::time_point now = Clock::now();
  return now - vigil_.called_at() > std::max<Clock::duration>((now - newest_pause_) / 8, kMoment);
}

std::optional<Error> Rounds::save_last() {
  Done done;
  for (int tries = 0; !has_last_ && tries < kLastTriesMax && (!done.error || may_pass(done));
       ++tries) {
    if (is_paused_) recover();
    if (!is_viable(job_)) break;
    done = take_round(true);
  }
  if (has_last_) return std::nullopt;
  return done.error.value_or(Error(Outcome::kDied, "the job ended first", "", ErrorId::kJobDied));
}

Done Rounds::take_round(bool is_last) {
  const bool is_hurried = plan_.at_notice == AtNotice::kEndSoon;
  const Round round{.link = std::make_shared<RoundLink>(),
                    .job = job_,
                    .keep = plan_.keep,
                    .checked = std::exchange(checked_, {}),
                    .may_be_last = is_hurried,
                    .is_hurried = is_hurried && is_last,
                    .may_lack_files = plan_.may_lack_files};
  if (is_last) vigil_.forget_call();
  Done done = vigil_.await_round(round, is_last, [&](Task& task) {
    const std::optional<Call>& call = vigil_.call();
    if (vigil_.ousting() || (call && call->kind == Call::Kind::kQuit)) task.cancel();
    if (is_last || !call || call->kind != Call::Kind::kNotice) return;
    round.link->give_notice();
    if (round.link->call_off()) task.cancel();
  });
  if (!done.snapshot && round.link->call_off()) checked_ = round.checked;
  newest_pause_ = round.link->paused_at();
  is_paused_ = leaves_job_paused(done);
  // That is noted only once the snapshot is durable, so a later failure costs nothing.
  has_last_ = round.link->has_ended_job() && !is_viable(job_);
  return done;
}

}  // namespace ckpt::supervisor
