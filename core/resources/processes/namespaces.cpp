// The job's namespaces. Unless it is a whole container, CRIU runs in them and makes none.

#include <linux/kcmp.h>
#include <sys/syscall.h>

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace namespaces {

// CRIU would silently give it those of its process.
std::optional<std::string> what_is_own(pid_t thread, pid_t pid) {
  const auto link = [](pid_t of, const std::string& kind) {
    return link_target(proc_path(of, "ns/" + kind));
  };
  for (const std::string kind : {"pid", "time"}) {
    if (link(thread, kind + "_for_children") != link(thread, kind))
      return fmt::format("a {} namespace for its future children", kind);
  }
  if (thread == pid) return std::nullopt;
  for (const std::string kind : {"mnt", "net", "uts", "ipc", "cgroup"}) {
    if (link(thread, kind) != link(pid, kind))
      return fmt::format("a {} namespace of its own", kind);
  }
  if (::syscall(SYS_kcmp, thread, pid, KCMP_FILES, 0, 0) > 0) return "descriptors of its own";
  if (::syscall(SYS_kcmp, thread, pid, KCMP_FS, 0, 0) > 0) return "a working directory of its own";
  return std::nullopt;
}

void check_threads(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  for (const pid_t thread : threads_of(pid)) {
    const std::optional<std::string> own = what_is_own(thread, pid);
    // One that is ending gives these up.
    if (!own || !is_viable(status_or_blank(thread).id) || !is_viable(process.id)) continue;
    return check.blockers.add(
        {pid, fmt::format("thread {} of process {} has {}, which would be lost", thread, pid, *own),
         "Save the job before it calls unshare or setns, or after that thread has ended.",
         ErrorId::kNamespace});
  }
}

// CRIU saves one of each for the whole job, and a cgroup namespace only with a container's cgroups.
void check_nested(const SaveCheck& check, pid_t pid) {
  for (const std::string kind : {"uts", "ipc", "time", "cgroup"}) {
    const bool is_kept = kind != "cgroup" || check.resources.is_container;
    if (share_namespace(pid, is_kept ? check.root() : ::getpid(), kind)) continue;
    check.blockers.add({pid, fmt::format("process {} has a {} namespace of its own", pid, kind),
                        "Run all of the job in one, and ckpt in the job's cgroup namespace.",
                        ErrorId::kNamespace});
  }
}

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  const pid_t root = check.root();
  if (check.resources.is_container || is_outside_containers(pid)) {
    check_threads(check, process);
    check_nested(check, pid);
  }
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
