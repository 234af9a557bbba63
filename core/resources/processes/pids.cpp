// The IDs of the job's threads. Where any is taken, the job gets a PID namespace.

#include <algorithm>

#include "core/base/wait.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace pids {

bool are_free(const std::set<pid_t>& pids, const std::function<bool(pid_t)>& is_reserved) {
  // A job that has just ended holds them until its parent has noticed.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  const std::uint64_t limit = number_in("/proc/sys/kernel/pid_max").value_or(~0ULL);
  const bool unheld = std::ranges::all_of(pids, [&](pid_t pid) {
    std::optional<ProcessStatus> holder;
    while ((holder = process_status(pid)) && holder->has_ended() && Clock::now() < deadline) {
      std::this_thread::sleep_for(kPollInterval);
    }
    return !holder && static_cast<std::uint64_t>(pid) < limit && !is_reserved(pid);
  });
  // A number also stays taken for as long as it names a process group or a session.
  return unheld && std::ranges::none_of(all_processes(), [&](pid_t pid) {
           const auto other = process_status(pid);
           return other && (pids.contains(other->group) || pids.contains(other->session));
         });
}

void check_restore(const RestoreCheck& check) {
  std::set<pid_t> pids = pids_of(check.manifest);
  if (check.options.clone || !are_free(pids, check.is_reserved))
    check.plan.free_pids = std::move(pids);
}

}  // namespace pids

const Kind kPids = {.check_restore = pids::check_restore};

}  // namespace ckpt::kinds
