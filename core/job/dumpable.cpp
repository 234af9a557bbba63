#include "core/job/dumpable.h"

#include <fmt/core.h>
#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/gpu/device_users.h"
#include "core/process/attachments.h"
#include "core/os/host.h"
#include "core/process/job_files.h"
#include "core/os/remote_call.h"
#include "core/process/sockets.h"

namespace ckpt {

namespace {

// Why CRIU cannot dump a descriptor with this target, and the remedy.
std::optional<std::pair<std::string, std::string>> undumpable(const std::string& target) {
  if (target == "anon_inode:[io_uring]") {
    return {{"an io_uring", "Start the job with `ckpt run -- COMMAND`, which turns io_uring off."}};
  }
  if (target == "anon_inode:[perf_event]" || target == "anon_inode:[userfaultfd]") {
    return {{"a " + target.substr(target.find('[')) + " descriptor", "Close it in the job."}};
  }
  if (target.starts_with("/dev/infiniband/")) {
    return {{"the RDMA device " + target, "Run the job without RDMA (NCCL_IB_DISABLE=1)."}};
  }
  return std::nullopt;
}

void check_place(const ProcessStatus& process, pid_t root, Blockers& blockers) {
  const pid_t pid = process.id.pid;
  if (!is_outside_containers(pid)) {
    if (pid != root && !is_outside_containers(process.parent)) return;
    blockers.add({pid, fmt::format("process {} is in a container or namespace of its own", pid),
                  fmt::format("Run ckpt in there, as with `nsenter --all --target {}`. From here, "
                              "only suspend and resume work.",
                              pid)});
  } else if (!share_namespace(pid, root, "net")) {
    blockers.add({pid, fmt::format("process {} has another network namespace than the job", pid),
                  "Run all of the job in one."});
  } else if (inner_id(pid) == 1) {
    blockers.add({pid,
                  "the job is the first process of its container, and cannot be restored as such",
                  "Start the container with an init (docker run --init), or give a child's PID."});
  } else if (process.session == 0 && process.group == pid) {
    blockers.add({pid, fmt::format("the session of process {} began outside this container", pid),
                  "Start the job with setsid."});
  }
}

bool holds_useless_devices(const Survey& survey, ProcessId id) {
  return !survey.is_cuda(id) && is_forked_worker(id.pid, survey.cuda, survey.inventory);
}

void start_session(ProcessId id) {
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

}  // namespace

void check_dumpable(const Survey& survey, Blockers& blockers) {
  for (const ProcessId& id : survey.processes) {
    const pid_t pid = id.pid;
    const std::optional<ProcessStatus> status = process_status(pid);
    if (!status || status->has_ended()) continue;
    check_place(*status, survey.processes[0].pid, blockers);
    if (keyed_number(proc_path(pid, "status"), "Uid").value_or(::getuid()) != ::getuid() &&
        !has_capability(CAP_SYS_RESOURCE)) {
      blockers.add({pid,
                    fmt::format("process {} belongs to another user, and CRIU needs "
                                "CAP_SYS_RESOURCE to read its limits",
                                pid),
                    "Give ckpt that capability; in a container, add --privileged."});
    }
    for (const OpenFile& file : open_files_of(pid)) {
      if (const auto problem = undumpable(file.target)) {
        blockers.add({pid,
                      fmt::format("process {} holds {} (fd {}), which CRIU cannot dump", pid,
                                  problem->first, file.fd),
                      problem->second});
      }
    }
    // Checkpoint closes the GPU's devices, but only in a process that runs CUDA itself.
    if (!survey.cuda_is_known || survey.is_cuda(id) || holds_useless_devices(survey, id)) continue;
    if (const std::optional<std::string> device = gpu_device_held_by(pid)) {
      blockers.add({pid, fmt::format("process {} has {} open without using CUDA", pid, *device),
                    "Have it call nvmlShutdown, perhaps from --before; or have it call cuInit, so "
                    "that the driver checkpoints it too."});
    }
  }
  blockers.add(unreachable_files(find_held_files(survey.pids(), {})));
}

void check_criu_suits(const CriuProgram& criu, const Survey& survey) {
  if (find_sockets(survey.pids()).has_internet_sockets) check_criu_dumps_sockets(criu);
}

void make_dumpable(const Survey& survey) {
  for (const ProcessId& id : survey.processes) {
    if (!is_viable(id)) continue;
    if (holds_useless_devices(survey, id)) drop_gpu_devices(id);
    if (process_status(id.pid).value_or(ProcessStatus()).session == 0) start_session(id);
  }
}

}  // namespace ckpt
