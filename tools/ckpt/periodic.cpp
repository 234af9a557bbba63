#include "tools/ckpt/periodic.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/job/preflight/survey.h"
#include "tools/service/recovery.h"
#include "tools/service/service.h"

namespace ckpt {
namespace {

constexpr Duration kLookInterval(50);

// A series that would never get a snapshot must not look as if it protected the job.
bool is_mistake(const service::Result& result) {
  constexpr std::array kIds = {
      ErrorId::kBadCertificate, ErrorId::kBadCredentials, ErrorId::kBadSetting,
      ErrorId::kKeyNeeded,      ErrorId::kNoBucket,       ErrorId::kNoCredentials,
      ErrorId::kNotEncrypted,   ErrorId::kWrongKey,       ErrorId::kWrongRegion,
      ErrorId::kBadKey,         ErrorId::kBadPath,        ErrorId::kDestinationTaken,
      ErrorId::kNoPrivileges,   ErrorId::kNotPermitted,   ErrorId::kPeerMismatch,
      ErrorId::kTooBig,         ErrorId::kUntrusted,      ErrorId::kVersionMismatch,
      ErrorId::kWrongJob,       ErrorId::kNoTrial};
  return result.has_outcome(Outcome::kUsage) || (result.has_outcome(Outcome::kRefused) &&
                                                 std::ranges::count(kIds, result.error->id()) > 0);
}

// The signal that cut the wait short, or 0.
int wait_while_alive(ProcessId job, Clock::time_point end) {
  while (is_viable(job) && Clock::now() < end) {
    const Duration left = std::chrono::ceil<Duration>(end - Clock::now());
    if (const int signal =
            service::await_interruption(std::clamp(left, Duration(0), kLookInterval)))
      return signal;
  }
  return service::await_interruption(Duration(0));
}

// The time between two rounds, in which the next one's parent is checked. A disk can spoil a record
// without a trace in its file's times, so the check comes as late as it can: it is timed to end
// with the interval.
class Interval {
 public:
  Interval(const service::Request& round, ProcessId job, Duration length)
      : check_{service::CheckParent{.series = std::get<service::SaveJob>(round.verb).to},
               round.settings},
        job_(job),
        length_(length) {
    // These are for saves.
    check_.settings.hooks = {};
    check_.settings.trace.reset();
    check_.settings.metrics_file.reset();
    check_.settings.shows_progress = false;
  }

  // Until a check has been timed, reading a snapshot is taken to last as long as writing it.
  void note_save(const service::Result& save) { check_time_ = check_time_.value_or(time_of(save)); }

  // Returns the signal that cut it short, or 0. What was checked by then is in `checked`.
  int pass(CheckedParts& checked) {
    const Clock::time_point end = Clock::now() + length_;
    // A server checks a parent itself, and a bucket's is not read.
    bool is_due =
        std::get<service::CheckParent>(check_.verb).series.kind == Location::Kind::kDirectory;
    while (is_due) {
      const int signal = wait_while_alive(job_, end - check_time_.value_or(Duration(0)));
      if (signal != 0 || !is_viable(job_)) return signal;
      service::Result result = service::run(check_, [](const service::Result& /*unwanted*/) {});
      checked = std::move(result.checked);
      if (result.signal != 0) return result.signal;
      log::detail(result.error ? fmt::format("the parent was not checked: {}", result.error->what())
                               : fmt::format("checked the parent in {:.2f} s", result.seconds));
      // The round then does the checking, and reports what is still wrong.
      if (checked.empty()) break;
      check_time_ = time_of(result);
      // One that was much quicker than expected would be stale by the end.
      is_due = end - Clock::now() > 2 * *check_time_ + std::chrono::seconds(1);
    }
    return wait_while_alive(job_, end);
  }

 private:
  static Duration time_of(const service::Result& result) {
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(result.seconds));
  }

  service::Request check_;
  const ProcessId job_;
  const Duration length_;
  std::optional<Duration> check_time_;
};

}  // namespace

int run_periodically(Invocation invocation) {
  service::Request& request = invocation.request;
  request.validate();
  auto& save = std::get<service::SaveJob>(request.verb);
  const ProcessId job = *(save.only_process = survey_tree(save.pid).processes[0]);
  const bool stops_at_end = save.stops_later = std::exchange(save.stop, false);
  const auto keep_connections = std::exchange(save.capture.keep_connections, {});
  log::show_times();

  Interval interval(request, job, *invocation.every);
  bool has_saved = false;
  bool is_paused = false;
  int signal = 0;
  const auto recover = [&] {
    const service::Result result = run_and_print(
        recovery_for(request, save.pid), {invocation.output.json, invocation.output.quiet, true});
    is_paused = result.has_outcome(Outcome::kPaused);
    return result.signal;
  };
  while (signal == 0 && is_viable(job)) {
    if (is_paused) signal = recover();
    if (!is_paused && signal == 0) {
      const service::Result result = run_and_print(request, invocation.output);
      save.round->checked.clear();
      if (!has_saved && is_mistake(result)) return result.exit_code();
      if (!result.error) interval.note_save(result);
      has_saved = has_saved || !result.error;
      if (has_saved) save.stops_later = save.round->checks_job = false;
      is_paused = result.has_outcome(Outcome::kPaused);
      signal = result.signal;
    }
    if (signal != 0) break;
    const Duration retry = std::min<Duration>(*invocation.every, std::chrono::seconds(5));
    signal = is_paused ? wait_while_alive(job, Clock::now() + retry)
                       : interval.pass(save.round->checked);
  }
  if (!is_viable(job)) {
    log::note("the job has ended");
    return 0;
  }
  if (signal != SIGTERM || !stops_at_end) return is_paused ? static_cast<int>(Outcome::kPaused) : 0;
  if (is_paused) recover();
  save.stop = true;
  save.capture.keep_connections = keep_connections;
  return run_and_print(request, invocation.output).exit_code();
}

}  // namespace ckpt
