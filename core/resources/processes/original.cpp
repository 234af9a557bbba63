// The process that was saved, which must not run twice unless the user asks for that.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace original {

// Where its PIDs were taken, an earlier restore has put it in a namespace. A clone has a network of
// its own too.
pid_t running_copy_of(const ProcessInfo& root) {
  if (command_of(root.pid) == root.command) return root.pid;
  for (const pid_t init : all_processes()) {
    if (!is_our_init(init) || !share_namespace(init, ::getpid(), "net")) continue;
    for (const pid_t pid : process_tree(init)) {
      if (inner_id(pid) == root.pid && command_of(pid) == root.command &&
          share_namespace(pid, ::getpid(), "net"))
        return pid;
    }
  }
  return 0;
}

void check_restore(const RestoreCheck& check) {
  const ProcessInfo& root = check.manifest.processes[0];
  const pid_t pid =
      check.original == Original::kIsGone && !root.command.empty() ? running_copy_of(root) : 0;
  if (pid == 0) return;
  check.blockers.add(
      {pid,
       fmt::format("the job is still running: its PID {} is taken by {}", pid, root.command[0]),
       "End it first, or add --clone to run a copy beside it.", ErrorId::kJobRunning});
}

}  // namespace original

const Kind kOriginal = {.check_restore = original::check_restore};

}  // namespace ckpt::kinds
