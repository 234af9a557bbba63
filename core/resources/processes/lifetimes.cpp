// When the job's processes began, which no call can set, and those that have half begun or ended.

#include <linux/kcmp.h>
#include <sys/syscall.h>

#include <csignal>

#include "core/base/wait.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace lifetimes {

void check_main_thread(const SaveCheck& check, pid_t pid) {
  const auto goes_on = [](pid_t thread) {
    // When the whole process ends, its threads have this signal from then until they are gone.
    const std::uint64_t pending =
        keyed_number(proc_path(thread, "status"), "SigPnd", 16).value_or(0);
    return (pending >> (SIGKILL - 1U) & 1U) == 0 && is_viable(status_or_blank(thread).id);
  };
  if (check.resources.statuses.contains(pid) || std::ranges::none_of(threads_of(pid), goes_on))
    return;
  check.blockers.add(
      {pid,
       fmt::format(
           "the main thread of process {} has ended before its others, which CRIU cannot dump",
           pid),
       "Have that thread wait for the others, and not call pthread_exit.", ErrorId::kUndumpable});
}

// A child of vfork does so until it runs its program, which is usually at once.
void check_shared_memory(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  const auto has_its_own = [&] {
    return ::syscall(SYS_kcmp, pid, process.parent, KCMP_VM, 0, 0) != 0 || !is_viable(process.id);
  };
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(2);
  poll_until([&] { return has_its_own() || Clock::now() > deadline; }, "a child to start",
             Cancellation(), Duration(1));
  if (has_its_own()) return;
  check.blockers.add(
      {pid, fmt::format("process {} runs in its parent's memory, which CRIU cannot dump", pid),
       "Run the command again once it has started its program, or ended.", ErrorId::kJobChanged});
}

void check_job(const SaveCheck& check) {
  for (const pid_t pid : check.resources.tree) check_main_thread(check, pid);
  const auto is_psutil = [](const MemoryRegion& region) {
    return region.path.find("/_psutil_linux.") != std::string::npos;
  };
  for (const auto& [pid, child] : check.resources.statuses) {
    const auto map = check.resources.maps.find(child.parent);
    if (map == check.resources.maps.end() || std::ranges::none_of(map->second, is_psutil)) continue;
    return check.blockers.add(
        {child.parent,
         fmt::format("process {} has psutil loaded, which takes a restored child for another "
                     "process, since its start time is new",
                     child.parent),
         "After a restore, have the job make its psutil.Process objects anew.",
         ErrorId::kStartTimes, Blocker::Weight::kWarns});
  }
}

}  // namespace lifetimes

const Kind kLifetimes = {.check_process = lifetimes::check_shared_memory,
                         .check_job = lifetimes::check_job};

}  // namespace ckpt::kinds
