#include "tools/service/recovery.h"

#include "core/base/log.h"
#include "tools/service/execute.h"
#include "tools/service/metrics_file.h"

namespace ckpt::service {
namespace {

// What the recovery's result means for the request that was interrupted, if not the same.
std::optional<Error> reinterpret(const Request& interrupted, const Result& recovery,
                                 const std::string& cause, const Error& undone) {
  if (interrupted.is<RestoreJob>())
    return recovery.error && !recovery.has_outcome(Outcome::kPaused) ? undone : recovery.error;
  const bool has_migrated = interrupted.is<MigrateJob>() && recovery.report.peer;
  if (!recovery.error && !has_migrated && interrupted.is<PausesJob>()) return undone;
  if (!recovery.has_outcome(Outcome::kRefused)) return recovery.error;
  if (interrupted.is<MigrateJob>()) {
    return Error(Outcome::kUnknown, cause + ", and the job is no longer here",
                 "The log of the peer's server says whether it runs there.",
                 ErrorId::kMigrationInDoubt);
  }
  const auto* save = std::get_if<SaveJob>(&interrupted.verb);
  if (save != nullptr && save->stop && !is_alive(status_or_blank(save->pid).id)) {
    return Error(Outcome::kDied, cause + ", and the job is gone",
                 "If `ckpt verify` finds the snapshot intact, restore it.", ErrorId::kJobDied);
  }
  return recovery.error;
}

}  // namespace

Request recovery_for(const Request& interrupted, pid_t pid) {
  RecoverJob verb{{.pid = pid}};
  if (const auto* resume = std::get_if<ResumeJob>(&interrupted.verb)) verb.from = resume->from;
  if (const auto* recover = std::get_if<RecoverJob>(&interrupted.verb)) verb.from = recover->from;
  Request request{verb, interrupted.settings};
  request.settings.hooks = {};
  return request;
}

Result recover_from_dead_worker(const Request& interrupted, bool was_memory_short) {
  // Only "probably", since the kernel's count of such kills is the whole host's.
  const std::string cause = was_memory_short
                                ? "ckpt's worker was killed, probably for lack of memory"
                                : "ckpt's worker was killed";
  const Error undone(
      Outcome::kUndone, cause + "; the command was undone",
      was_memory_short
          ? "Free memory, or raise the limit of ckpt's cgroup, and run the command again."
          : "See dmesg for an out-of-memory kill, and run the command again.",
      ErrorId::kWorkerKilled);
  const auto* restore = std::get_if<RestoreJob>(&interrupted.verb);
  const std::optional<pid_t> pid =
      restore != nullptr ? find_interrupted_restore(JournalStore(), restore->from.directory)
                         : interrupted.pid();
  if (!pid) return {.error = undone};

  log::note(cause + "; recovering the job");
  Request recovery = recovery_for(interrupted, *pid);
  recovery.settings.trace.reset();
  recovery.settings.metrics_file.reset();
  Result result = execute(recovery);
  result.error = reinterpret(interrupted, result, cause, undone);
  record_metrics(interrupted, result);
  result.after_status = interrupted.settings.hooks.run_after(interrupted.name(), {}, result);
  return result;
}

}  // namespace ckpt::service
