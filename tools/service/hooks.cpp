#include "tools/service/hooks.h"

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/os/subprocess.h"
#include "tools/service/interrupts.h"

namespace ckpt::service {

namespace {

int run_hook(const std::string& script, const char* phase, const std::string& command,
             std::optional<pid_t> pid, const std::string& peer,
             std::vector<std::string> environment) {
  environment.insert(
      environment.end(),
      {fmt::format("CKPT_PHASE={}", phase), "CKPT_COMMAND=" + command,
       "CKPT_PID=" + (pid ? std::to_string(*pid) : ""), "CKPT_PEER=" + peer,
       "CKPT_NETNS=" + (pid && peer.empty() ? proc_path(*pid, "ns/net").string() : "")});
  // A hook that follows an interruption has a job to put back in service. One that comes once the
  // hook has started must count.
  const Cancellation cancellation = interrupts().token().renewed();
  Subprocess hook({.command = {"/bin/sh", "-c", script},
                   .environment = environment,
                   .descriptors = {{1, STDERR_FILENO}, {2, STDERR_FILENO}},
                   .own_session = true});
  WaitNotice notice(fmt::format("the --{} command", phase));
  for (;;) {
    if (const std::optional<int> status = hook.wait(kPollInterval)) return *status;
    if (cancellation.is_requested()) ::kill(-hook.pid(), SIGKILL);
    notice.tick();
  }
}

}  // namespace

void Hooks::run_before(const std::string& command, std::optional<pid_t> pid) const {
  if (before.empty()) return;
  if (const int status = run_hook(before, "before", command, pid, "", {})) {
    throw Error(Outcome::kRefused,
                fmt::format("the --before command failed with status {}", status),
                "See its output above. ckpt has not touched the job.", ErrorId::kHookFailed);
  }
}

std::optional<int> Hooks::run_after(const std::string& command, std::optional<pid_t> pid,
                                    const Result& result) const noexcept {
  if (after.empty()) return std::nullopt;
  int status = 127;
  try {
    status = run_hook(
        after, "after", command, result.report.pid ? result.report.pid : pid,
        result.report.peer.value_or(""),
        {fmt::format("CKPT_EXIT_CODE={}", result.exit_code()),
         fmt::format("CKPT_ERROR_ID={}", result.error ? to_string(result.error->id()) : ""),
         "CKPT_LOCATION=" + result.location.value_or("")});
  } catch (const Error& error) {
    log::error(error.what(), error.remedy());
  }
  if (status != 0) {
    log::error(fmt::format("the --after command failed with status {}", status),
               "See its output above. ckpt's exit code speaks only of its own work.");
  }
  return status;
}

}  // namespace ckpt::service
