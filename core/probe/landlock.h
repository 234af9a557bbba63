#pragma once

#include <linux/landlock.h>
#include <sched.h>

#include <cstdlib>

#include "core/probe/borrowed_thread.h"

namespace ckpt::probe {

/// By our ID for it, which in a container is not the one that clone(2) returned.
inline pid_t newest_thread(pid_t process) {
  const std::unique_ptr<DIR, Closer> threads(::opendir(proc_file(process, "task").data()));
  pid_t newest = 0;
  while (const dirent* entry = threads ? ::readdir(threads.get()) : nullptr)
    newest = static_cast<pid_t>(std::strtol(entry->d_name, nullptr, 10));
  return newest;
}

/// Whether Landlock confines `thread`, which has no_new_privs set; false if it cannot be asked.
/// The kernel does not tell, but allows only so many layers of rules. So a new thread, which
/// inherits them and runs none of the job's code, adds as many as it can and ends.
inline bool has_landlock(BorrowedThread& thread, pid_t process, std::uint64_t instruction) {
  constexpr int kLayersMax = 16;
  constexpr std::uint64_t kTracedThread =
      CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_PTRACE;
  thread.write_scratch({LANDLOCK_ACCESS_FS_MAKE_BLOCK});
  const long made =
      thread.call(SYS_landlock_create_ruleset, {thread.scratch(), sizeof(std::uint64_t)});
  if (made < 0) return false;
  const auto rules = static_cast<std::uint64_t>(made);
  long result = 0;
  if (thread.call(SYS_clone, {kTracedThread}) > 0) {
    const pid_t id = newest_thread(process);
    while (::waitpid(id, nullptr, __WALL) < 0 && errno == EINTR) {
    }
    BorrowedThread spare(id, instruction);
    for (int layers = 0; layers < kLayersMax && result == 0; ++layers)
      result = spare.call(SYS_landlock_restrict_self, {rules});
    spare.call(SYS_exit, {});
  }
  thread.call(SYS_close, {rules});
  return result == -E2BIG;
}

}  // namespace ckpt::probe
