#include "core/job/preflight/survey.h"

#include <fmt/chrono.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>

#include "core/base/ranges.h"
#include "core/container/mounts.h"
#include "core/engine/parking/arbiter_client.h"
#include "core/gpu/device_users.h"
#include "core/gpu/hidden_use.h"
#include "core/gpu/host_memory.h"
#include "core/gpu/sharing.h"
#include "core/job/preflight/host_checks.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

// Adds what would make a driver call hang or a ptrace call fail. False if there is any.
bool check_reachable(ProcessId id, bool needs_driver, Blockers& blockers) {
  const pid_t pid = id.pid;
  const pid_t tracer = tracer_of(pid);
  if (pid == ::getpid()) {
    blockers.add({pid, "ckpt is itself part of the job", "Run it from outside the job's processes.",
                  ErrorId::kWrongJob});
  } else if (tracer != 0) {
    blockers.add({pid, fmt::format("process {} is traced by process {}", pid, tracer),
                  "Detach that debugger or profiler.", ErrorId::kJobTraced});
  } else if (is_frozen(pid)) {
    blockers.add({pid, fmt::format("process {} is in a frozen cgroup", pid),
                  "Thaw that, or unpause its container, first.", ErrorId::kJobStopped});
  } else if (needs_driver && status_or_blank(pid).state == 'T') {
    blockers.add({pid, fmt::format("process {} is stopped (SIGSTOP)", pid),
                  fmt::format("Continue it first: kill -CONT {}", pid), ErrorId::kJobStopped});
  } else {
    return true;
  }
  return false;
}

// A restore needs a place for each such GPU. A container has the nodes of only some of its host's.
bool can_see(const Survey& survey, const Gpu& gpu) {
  const pid_t top = survey.processes[0].pid;
  const auto uses_it = [&](const CudaProcess& process) {
    return std::ranges::count(process.memory, gpu.info.uuid, &GpuUse::uuid) > 0;
  };
  return gpu.device_node.empty() || !is_container(top) ||
         std::ranges::any_of(survey.cuda, uses_it) ||
         S_ISCHR(lstat_of(proc_path(top, "root" + gpu.device_node)).st_mode);
}

void survey_suspended(const Context& context, Survey& survey, Blockers& blockers) {
  survey.cuda = survey.suspension->cuda;
  for (const ProcessId& id : survey.processes) check_reachable(id, survey.is_cuda(id), blockers);
  survey.cuda_is_known = blockers.attempt([&] {
    survey.inventory = context.gpus.inventory();
    survey.sharing = context.engines.sharing_among(survey.cuda);
  });
}

}  // namespace

std::vector<pid_t> Survey::pids() const { return transformed(processes, &ProcessId::pid); }

bool Survey::is_cuda(ProcessId id) const {
  return std::ranges::count(cuda, id, &CudaProcess::id) > 0;
}

std::uint64_t Survey::gpu_bytes() const {
  return suspension ? 0 : sum_of(cuda, &CudaProcess::image_bytes_estimate);
}

std::uint64_t Survey::total_bytes() const { return gpu_bytes() + sum_of(pids(), resident_memory); }

Survey survey_tree(pid_t pid) {
  const std::optional<ProcessStatus> root = process_status(pid);
  if (!root || !is_alive(root->id)) {
    throw Error({{pid, fmt::format("there is no process {}", pid), "Check the PID with ps.",
                  ErrorId::kNoProcess}});
  }
  const std::uint64_t leader = keyed_number(proc_path(pid, "status"), "Tgid").value_or(0);
  if (leader != static_cast<std::uint64_t>(pid)) {
    throw Error({{pid, fmt::format("{} is a thread of process {}", pid, leader),
                  fmt::format("Use --pid {}.", leader), ErrorId::kNoProcess}});
  }
  Survey survey;
  for (const pid_t member : process_tree(pid)) {
    const std::optional<ProcessStatus> status = process_status(member);
    if (status) survey.processes.push_back(status->id);
    if (!status || status->state != 'T') continue;
    survey.stopped.push_back(status->id);
    survey.stop_signals[member] = status->stop_signal;
  }
  if (survey.processes.size() > kProcessesMax) {
    throw Error({{pid, fmt::format("the job has more than {} processes", kProcessesMax),
                  "Save a smaller part of it.", ErrorId::kTooBig}});
  }
  return survey;
}

void check_no_journal(const Context& context, const Survey& survey, Blockers& blockers) {
  for (const Journal& journal : context.journals.all()) {
    const auto member = std::find_first_of(survey.processes.begin(), survey.processes.end(),
                                           journal.processes.begin(), journal.processes.end());
    if (member == survey.processes.end()) continue;
    const bool suspended = journal.state == JobState::kSuspended;
    blockers.add(
        {member->pid,
         fmt::format(fmt::runtime(suspended ? "process {} is suspended"
                                            : "a ckpt command on process {} is unfinished"),
                     member->pid),
         fmt::format("Run `ckpt {} --pid {}` first.", suspended ? "resume" : "recover",
                     journal.root),
         ErrorId::kJobUnfinished});
  }
}

Blocker without_cuda(pid_t pid) {
  return {pid, fmt::format("process {} and its children do not use CUDA", pid),
          "Give the PID of the job that holds the GPU; nvidia-smi shows it.", ErrorId::kWrongJob};
}

void refuse_if_unreachable(ProcessId id) {
  Blockers blockers;
  if (is_viable(id)) check_reachable(id, true, blockers);
  blockers.throw_if_any();
}

void survey_gpu_use(const Context& context, Survey& survey, Blockers& blockers) {
  if (survey.suspension) return survey_suspended(context, survey, blockers);
  Blockers unfinished;
  check_no_journal(context, survey, unfinished);
  blockers.add(unfinished.list());
  if (!unfinished.empty()) return;

  survey.cuda_is_known = true;
  std::vector<ProcessId> candidates;
  for (const ProcessId& id : survey.processes) {
    const bool has_driver = static_cast<bool>(context.gpus.library_of(id.pid));
    const bool reachable = check_reachable(id, has_driver, blockers);
    if (!has_driver) continue;
    if (reachable) candidates.push_back(id);
    survey.cuda_is_known = survey.cuda_is_known && reachable;
  }
  if (candidates.empty()) return;
  survey.cuda_is_known &= blockers.attempt([&] {
    context.gpus.load();
    const auto inventory = context.gpus.inventory_in_background();
    bool has_reserve = false;
    for (const ProcessId& id : candidates) {
      const auto found =
          as_cuda_process(context.gpus, id, survey.cuda, inventory, context.cancellation());
      if (!found) continue;
      const auto& [process, state] = *found;
      const EngineResidue residue = context.engines.residue_in(id.pid);
      has_reserve = has_reserve || residue.has_reserve;
      if (residue.obstacle) blockers.add(*residue.obstacle);
      if (state != GpuState::kRunning || residue.is_gated) {
        blockers.add({id.pid,
                      fmt::format("another tool has left process {} {}", id.pid,
                                  to_string(std::max(state, GpuState::kLocked))),
                      fmt::format("Run `ckpt recover --pid {}` first.", id.pid),
                      ErrorId::kJobUnfinished});
      } else if (may_have_fatal_host_memory(id.pid)) {
        const JobLock lock(survey.is_locked ? std::vector<pid_t>() : std::vector{id.pid});
        blockers.add(fatal_host_memory(id.pid, process.driver_thread));
      }
      survey.inventory = await_answer(inventory, context.cancellation());
      survey.cuda.push_back(process);
    }
    share_out(survey.inventory, survey.cuda);
    blockers.add(survey.inventory.objections_to(pids_of(survey.cuda)));
    survey.sharing = context.engines.sharing_among(survey.cuda);
    blockers.add(unrestorable_imports(context.gpus, survey.cuda, survey.inventory, survey.sharing));
    blockers.add(signs_of_sharing(survey.cuda, survey.inventory, survey.sharing));
    // The margin is checked again in the pause, when the reserve has been given up.
    if (!has_reserve) check_restore_margin(survey, blockers);
  });
}

void refresh_processes(const Context& context, Survey& survey) {
  Survey now = survey_tree(survey.processes[0].pid);
  survey.processes = std::move(now.processes);
  survey.stopped = std::move(now.stopped);
  survey.stop_signals = std::move(now.stop_signals);
  std::promise<Inventory> known;
  known.set_value(survey.inventory);
  const std::shared_future<Inventory> inventory = known.get_future();
  for (const ProcessId& id : survey.processes) {
    if (survey.is_cuda(id) || !context.gpus.library_of(id.pid)) continue;
    refuse_if_unreachable(id);
    if (!as_cuda_process(context.gpus, id, survey.cuda, inventory, context.cancellation()))
      continue;
    throw Error(
        Outcome::kUndone,
        fmt::format("process {} started to use CUDA while the job was being paused", id.pid),
        "Run the command again once the job has started all its processes.", ErrorId::kJobChanged);
  }
}

Manifest describe_job(const Survey& survey, SnapshotKind kind, std::string_view engine) {
  Manifest manifest{.kind = kind,
                    .created = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr))),
                    .writer = "ckpt " CKPT_VERSION,
                    .engine = std::string(engine),
                    .host = describe_host()};
  manifest.host.driver = survey.inventory.driver_version;
  for (const Gpu& gpu : survey.inventory.gpus) {
    if (can_see(survey, gpu)) manifest.host.gpus.push_back(gpu.info);
  }
  // CRIU runs in the job's PID namespace, and a snapshot names processes as its images do.
  const auto name_of = [&](pid_t pid) { return kind == SnapshotKind::kJob ? inner_id(pid) : pid; };
  for (const pid_t pid : process_tree(survey.processes[0].pid)) {
    ProcessInfo& process = manifest.processes.emplace_back(ProcessInfo{
        name_of(pid), name_of(status_or_blank(pid).parent),
        static_cast<std::uint32_t>(keyed_number(proc_path(pid, "status"), "Uid").value_or(0)),
        command_of(pid), transformed(threads_of(pid), name_of)});
    process.is_stopped = std::ranges::count(survey.stopped, pid, &ProcessId::pid) > 0;
    if (const auto known = survey.stop_signals.find(pid); known != survey.stop_signals.end())
      process.stop_signal = known->second;

    for (const CudaProcess& cuda : survey.cuda) {
      if (cuda.id.pid != pid) continue;
      process.driver_thread = name_of(cuda.driver_thread);
      process.gpu_memory = cuda.memory;
      process.shares_gpus = shares_gpus(pid);
    }
  }
  // In a job that runs, processes and threads end while they are being described.
  std::erase_if(manifest.processes, [](const ProcessInfo& process) { return process.pid == 0; });
  for (ProcessInfo& process : manifest.processes) std::erase(process.threads, 0);
  if (manifest.processes.empty()) throw death_of(survey.processes[0].pid);
  return manifest;
}

}  // namespace ckpt
