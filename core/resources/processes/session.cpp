// The job's session, which CRIU can dump only if it began in the job's PID namespace.

#include <sys/syscall.h>

#include "core/base/log.h"
#include "core/os/remote_call.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace session {

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  // Only the leader of a process group cannot start a session.
  if (process.session != 0 || process.group != pid) return;
  // These are refused for their namespaces, and setsid would not help.
  if (!is_outside_containers(pid) || !share_namespace(pid, check.root(), "net") ||
      inner_id(pid) == 1)
    return;
  check.blockers.add({pid,
                      fmt::format("the session of process {} began outside this container", pid),
                      "Start the job with setsid.", ErrorId::kNamespace});
}

void prepare_dump(ProcessId id) {
  if (status_or_blank(id.pid).session != 0) return;
  try {
    Tracee thread(id.pid);
    RemoteCaller(id.pid, thread).system_call("start a session", SYS_setsid, {});
    log::note(
        "the job gets a session of its own, since CRIU cannot dump one that began outside "
        "this PID namespace");
  } catch (const Error&) {
    if (is_viable(id)) throw;
  }
}

}  // namespace session

const Kind kSession = {.check_process = session::check_process,
                       .prepare_dump = session::prepare_dump};

}  // namespace ckpt::kinds
