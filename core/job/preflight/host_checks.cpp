#include "core/job/preflight/host_checks.h"

#include <fmt/core.h>

#include "core/agent/protocol.h"
#include "core/os/freezer.h"
#include "core/os/host.h"
#include "core/os/shelter.h"

namespace ckpt {

void check_privileges(const Context& context, bool with_criu, Blockers& blockers) {
  if (with_criu && is_under_gvisor()) {
    return blockers.add({0, "CRIU cannot save or restore a process under gVisor",
                         "Save the whole sandbox with `runsc checkpoint`, or use `ckpt suspend`.",
                         ErrorId::kNoPrivileges});
  }
  if (context.privileges.trace && (!with_criu || context.privileges.admin)) return;
  blockers.add({0,
                fmt::format("ckpt lacks privileges: it needs root, with CAP_SYS_PTRACE{}",
                            with_criu ? " and CAP_SYS_ADMIN" : ""),
                "Run it with sudo; in a container, add --privileged.", ErrorId::kNoPrivileges});
}

void require_privileges(const Context& context, bool with_criu) {
  Blockers blockers;
  check_privileges(context, with_criu, blockers);
  blockers.throw_if_any();
}

std::pair<JobLock, Survey> lock_running_job(const Context& context, pid_t pid, bool with_criu) {
  context.report.pid = pid;
  context.monitor().begin_phase("preflight", "ckpt");
  Survey survey = survey_tree(pid);
  require_privileges(context, with_criu);
  context.journals.sweep(context.drafts);
  JobLock lock(survey.pids());
  survey.is_locked = true;
  return {std::move(lock), std::move(survey)};
}

void check_restore_margin(const Survey& survey, Blockers& blockers) {
  std::vector<GpuUse> margins;
  for (const CudaProcess& process : survey.cuda) {
    for (const GpuUse& use : process.memory) margins.push_back({use.uuid, 0});
  }
  if (survey.inventory.shortages(margins).empty()) return;
  blockers.add({0, "the GPU is so full that the driver might not be able to put the job back",
                fmt::format("Free {} of GPU memory for each of the job's processes.",
                            format_size(kRestoreMarginBytes)),
                ErrorId::kGpuFull});
}

void check_room_in_ram(const Context& context, const Survey& survey, const std::string& remedy,
                       Blockers& blockers, const std::function<std::uint64_t()>& blank_bytes) {
  std::uint64_t needed = survey.gpu_bytes();
  bool may_need_less = static_cast<bool>(blank_bytes);
  // The processes usually share one cgroup, so each must have room for all.
  for (const CudaProcess& process : survey.cuda) {
    const std::uint64_t room =
        spare_memory(process.id.pid) + context.engines.residue_in(process.id.pid).kept_bytes;
    if (room < needed && std::exchange(may_need_less, false))
      needed = minus_or_zero(needed, blank_bytes());
    if (room >= needed) continue;
    blockers.add({process.id.pid,
                  fmt::format("the GPU's state needs {} of RAM, and the host or the cgroup of "
                              "process {} can spare {}",
                              format_size(needed), process.id.pid, format_size(room)),
                  remedy, ErrorId::kNoMemory});
  }
}

void check_shelter(pid_t job, Blockers& blockers) {
  if (Shelter(job).is_reachable()) return;
  blockers.add({job,
                "CRIU cannot leave ckpt's cgroup, so a kill of that cgroup could kill the job too",
                "Run ckpt in the job's cgroup, or where the host's /sys/fs/cgroup can be written.",
                ErrorId::kNoCgroups, Blocker::Weight::kDiffers});
}

void check_freezer(pid_t pid, Blockers& blockers) {
  if (freezer_for(pid, "")) return;
  blockers.add({0,
                fmt::format("ckpt cannot freeze the job on {}, so a SIGCONT could make both copies "
                            "run",
                            describe_host().name),
                "Run ckpt where /sys/fs/cgroup can be written; in a container, add --privileged.",
                ErrorId::kNoCgroups, Blocker::Weight::kDiffers});
}

void check_room_for_buffers(const Context& context, const Survey& survey, Blockers& blockers) {
  constexpr std::uint64_t kForCodeAndCriu = 32 * kMiB;
  // Buffers take memory only as they are first used.
  std::uint64_t bytes =
      kForCodeAndCriu + std::min(survey.total_bytes(), context.pipeline.buffer_bytes());
  bytes += survey.cuda.size() * agent::Ring::kBytes;
  blockers.attempt([&] { require_memory(bytes, "its buffers"); });
}

}  // namespace ckpt
