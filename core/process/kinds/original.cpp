// The process that was saved, which must not run twice unless the user asks for that.

#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void check_restore(const RestoreCheck& check) {
  if (check.site.clone || check.site.network || check.site.replaces_original) return;
  const ProcessInfo& root = check.manifest.processes[0];
  if (command_of(root.pid) != root.command || root.command.empty()) return;
  check.blockers.add({root.pid,
                      fmt::format("the job is still running: its PID {} is taken by {}", root.pid,
                                  root.command[0]),
                      "End it first, or add --clone to run a copy beside it."});
}

}  // namespace

const Kind kOriginal = {.check_restore = check_restore};

}  // namespace ckpt::kinds
