#include "tools/ckpt/periodic.h"

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/job/preflight/survey.h"
#include "tools/ckpt/worker.h"

namespace ckpt {
namespace {

constexpr Duration kLookInterval(50);

bool has_outcome(const Verdict& verdict, Outcome outcome) {
  return verdict.exit_code == static_cast<int>(outcome);
}

// A series that would never get a snapshot must not look as if it protected the job.
bool is_mistake(const Verdict& verdict) {
  constexpr std::array kIds = {
      ErrorId::kBadCertificate, ErrorId::kBadCredentials, ErrorId::kBadSetting,
      ErrorId::kKeyNeeded,      ErrorId::kNoBucket,       ErrorId::kNoCredentials,
      ErrorId::kNotEncrypted,   ErrorId::kWrongKey,       ErrorId::kWrongRegion,
      ErrorId::kBadKey,         ErrorId::kBadPath,        ErrorId::kDestinationTaken,
      ErrorId::kNoPrivileges,   ErrorId::kNotPermitted,   ErrorId::kPeerMismatch,
      ErrorId::kTooBig,         ErrorId::kUntrusted,      ErrorId::kVersionMismatch,
      ErrorId::kWrongJob,       ErrorId::kNoTrial};
  return has_outcome(verdict, Outcome::kUsage) || (has_outcome(verdict, Outcome::kRefused) &&
                                                   std::ranges::count(kIds, verdict.error_id) > 0);
}

// The signal that cut the wait short, or 0.
int wait_while_alive(ProcessId job, Duration interval) {
  for (const auto end = Clock::now() + interval; is_viable(job) && Clock::now() < end;) {
    const Duration left = std::chrono::ceil<Duration>(end - Clock::now());
    if (const int signal = await_interruption(std::clamp(left, Duration(0), kLookInterval)))
      return signal;
  }
  return await_interruption(Duration(0));
}

Invocation recovery_for(Invocation invocation) {
  invocation.command = recover_command();
  invocation.hooks = {};
  invocation.arguments.force = false;
  invocation.output.to_standard_error = true;
  return invocation;
}

}  // namespace

int run_periodically(Invocation invocation) {
  Arguments& arguments = invocation.arguments;
  const ProcessId job = *(arguments.process = survey_tree(*arguments.pid).processes[0]);
  arguments.stops_at_end = std::exchange(arguments.stop, false);
  log::show_times();
  bool is_paused = false;
  int signal = 0;
  const auto recover = [&] {
    const Verdict verdict = run_once_in_worker(recovery_for(invocation));
    is_paused = has_outcome(verdict, Outcome::kPaused);
    return verdict.signal;
  };
  while (signal == 0 && is_viable(job)) {
    if (is_paused) signal = recover();
    if (!is_paused && signal == 0) {
      const Verdict verdict = run_once_in_worker(invocation);
      if (!arguments.has_saved && is_mistake(verdict)) return verdict.exit_code;
      arguments.has_saved = arguments.has_saved || verdict.exit_code == 0;
      is_paused = has_outcome(verdict, Outcome::kPaused);
      signal = verdict.signal;
    }
    if (signal == 0)
      signal = wait_while_alive(
          job, is_paused ? std::min<Duration>(*arguments.every, std::chrono::seconds(5))
                         : *arguments.every);
  }
  if (!is_viable(job)) {
    log::note("the job has ended");
    return 0;
  }
  if (signal != SIGTERM || !arguments.stops_at_end)
    return is_paused ? static_cast<int>(Outcome::kPaused) : 0;
  if (is_paused) recover();
  arguments.stop = true;
  return run_once_in_worker(invocation).exit_code;
}

}  // namespace ckpt
