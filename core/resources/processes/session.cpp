// The job's session, which CRIU can dump only if it began in the job's PID namespace.

#include <sys/syscall.h>

#include "core/base/log.h"
#include "core/os/remote_call.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace session {

// CRIU gives a process its session by forking it from there. It stands in for a leader that has
// ended only next to the top process.
bool has_unreachable_session(const JobResources& resources, const ProcessStatus& process) {
  const pid_t root = resources.tree[0];
  if (process.id.pid == root || process.parent == root || process.session == process.id.pid ||
      process.session == 0)
    return false;
  for (pid_t pid = process.parent;;) {
    const auto above = resources.statuses.find(pid);
    if (above == resources.statuses.end() || above->second.session == process.session) return false;
    if (pid == root) return true;
    pid = above->second.parent;
  }
}

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  if (has_unreachable_session(check.resources, process)) {
    check.blockers.add({pid,
                        fmt::format("process {} is in a session that none of its ancestors is in, "
                                    "which CRIU cannot restore",
                                    pid),
                        "Have it call setsid.", ErrorId::kUndumpable});
  }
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
