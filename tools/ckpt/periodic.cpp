#include "tools/ckpt/periodic.h"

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
int wait_while_alive(ProcessId job, Duration interval) {
  for (const auto end = Clock::now() + interval; is_viable(job) && Clock::now() < end;) {
    const Duration left = std::chrono::ceil<Duration>(end - Clock::now());
    if (const int signal =
            service::await_interruption(std::clamp(left, Duration(0), kLookInterval)))
      return signal;
  }
  return service::await_interruption(Duration(0));
}

}  // namespace

int run_periodically(Invocation invocation) {
  service::Request& request = invocation.request;
  request.validate();
  auto& save = std::get<service::SaveJob>(request.verb);
  const ProcessId job = *(save.only_process = survey_tree(save.pid).processes[0]);
  const bool stops_at_end = save.stops_later = std::exchange(save.stop, false);
  const auto keep_connections = std::exchange(save.capture.keep_connections, {});
  log::show_times();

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
      if (!has_saved && is_mistake(result)) return result.exit_code();
      has_saved = has_saved || !result.error;
      if (has_saved) save.stops_later = save.round->checks_job = false;
      is_paused = result.has_outcome(Outcome::kPaused);
      signal = result.signal;
    }
    if (signal == 0)
      signal = wait_while_alive(
          job, is_paused ? std::min<Duration>(*invocation.every, std::chrono::seconds(5))
                         : *invocation.every);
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
