// The user that a process runs as.

#include <unistd.h>

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace credentials {

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  if (keyed_number(proc_path(pid, "status"), "Uid").value_or(::getuid()) != ::getuid() &&
      !check.privileges.limits) {
    check.blockers.add({pid,
                        fmt::format("process {} belongs to another user, and CRIU needs "
                                    "CAP_SYS_RESOURCE to read its limits",
                                    pid),
                        "Give ckpt that capability; in a container, add --privileged.",
                        ErrorId::kNoPrivileges});
  }
}

}  // namespace credentials

const Kind kCredentials = {.check_process = credentials::check_process};

}  // namespace ckpt::kinds
