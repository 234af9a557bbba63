// The namespaces of a job that is not a whole container. CRIU runs in them, and makes none.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace namespaces {

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  const pid_t root = check.root();
  if (check.resources.is_container) return;
  if (!is_outside_containers(pid)) {
    if (pid != root && !is_outside_containers(process.parent)) return;
    check.blockers.add({pid,
                        fmt::format("process {} is in a container or namespace of its own", pid),
                        fmt::format("Give the PID of the container's first process, or run ckpt in "
                                    "there, as with `nsenter --all --target {}`.",
                                    pid),
                        ErrorId::kNamespace});
  } else if (!share_namespace(pid, root, "net")) {
    check.blockers.add({pid,
                        fmt::format("process {} has another network namespace than the job", pid),
                        "Run all of the job in one.", ErrorId::kNamespace});
  } else if (inner_id(pid) == 1) {
    check.blockers.add(
        {pid, "the job is the first process of its container, and cannot be restored as such",
         "Start the container with an init (docker run --init), or give a child's PID.",
         ErrorId::kNamespace});
  }
}

}  // namespace namespaces

const Kind kNamespaces = {.check_process = namespaces::check_process};

}  // namespace ckpt::kinds
