#include "core/job/survey.h"

#include <fmt/chrono.h>
#include <fmt/core.h>
#include <linux/capability.h>
#include <unistd.h>

#include <algorithm>

#include "core/gpu/device_users.h"
#include "core/gpu/sharing.h"
#include "core/job/journal.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

void check_not_in_hand(const Survey& survey, Blockers& blockers) {
  for (const Journal& journal : Journal::all()) {
    const auto member = std::find_first_of(survey.processes.begin(), survey.processes.end(),
                                           journal.processes.begin(), journal.processes.end());
    if (member == survey.processes.end()) continue;
    const bool suspended = journal.step == Journal::Step::kSuspended;
    blockers.add(
        {member->pid,
         fmt::format(fmt::runtime(suspended ? "process {} is suspended"
                                            : "a ckpt command on process {} is unfinished"),
                     member->pid),
         fmt::format("Run `ckpt {} --pid {}` first.", suspended ? "resume" : "recover",
                     journal.root)});
  }
}

}  // namespace

std::vector<pid_t> Survey::pids() const {
  std::vector<pid_t> all;
  all.reserve(processes.size());
  for (const ProcessId& id : processes) all.push_back(id.pid);
  return all;
}

bool Survey::is_cuda(ProcessId id) const {
  return std::any_of(cuda.begin(), cuda.end(),
                     [&](const CudaProcess& one) { return one.id == id; });
}

std::uint64_t Survey::gpu_bytes() const {
  std::uint64_t total = 0;
  for (const CudaProcess& process : cuda) total += process.image_bytes_estimate();
  return total;
}

std::uint64_t Survey::host_bytes() const {
  std::uint64_t total = 0;
  for (const ProcessId& id : processes) total += resident_memory(id.pid);
  return total;
}

Survey survey_tree(pid_t pid) {
  const std::optional<ProcessStatus> root = process_status(pid);
  if (!root || !is_alive(root->id)) {
    throw Error({{pid, fmt::format("there is no process {}", pid), "Check the PID with ps."}});
  }
  const std::uint64_t leader = keyed_number(proc_path(pid, "status"), "Tgid").value_or(0);
  if (leader != static_cast<std::uint64_t>(pid)) {
    throw Error({{pid, fmt::format("{} is a thread of process {}", pid, leader),
                  fmt::format("Use --pid {}.", leader)}});
  }
  Survey survey;
  for (const pid_t member : process_tree(pid)) {
    if (const auto status = process_status(member)) survey.processes.push_back(status->id);
  }
  if (survey.processes.size() > kProcessesMax) {
    throw Error({{pid, fmt::format("the job has more than {} processes", kProcessesMax),
                  "Save a smaller part of it."}});
  }
  return survey;
}

void check_privileges(bool with_criu, Blockers& blockers) {
  if (has_capability(CAP_SYS_PTRACE) && (!with_criu || has_capability(CAP_SYS_ADMIN))) return;
  blockers.add({0,
                fmt::format("ckpt lacks privileges: it needs root, with CAP_SYS_PTRACE{}",
                            with_criu ? " and CAP_SYS_ADMIN" : ""),
                "Run it with sudo; in a container, add --privileged."});
}

void require_privileges(bool with_criu) {
  Blockers blockers;
  check_privileges(with_criu, blockers);
  blockers.throw_if_any();
}

bool check_reachable(ProcessId id, Blockers& blockers) {
  const pid_t pid = id.pid;
  const pid_t tracer = tracer_of(pid);
  if (pid == ::getpid()) {
    blockers.add(
        {pid, "ckpt is itself part of the job", "Run it from outside the job's processes."});
  } else if (tracer != 0) {
    blockers.add({pid, fmt::format("process {} is traced by process {}", pid, tracer),
                  "Detach that debugger or profiler."});
  } else if (process_status(pid).value_or(ProcessStatus()).state == 'T') {
    blockers.add({pid, fmt::format("process {} is stopped (SIGSTOP)", pid),
                  fmt::format("Continue it first: kill -CONT {}", pid)});
  } else {
    return true;
  }
  return false;
}

void refuse_if_unreachable(ProcessId id) {
  Blockers blockers;
  if (is_viable(id)) check_reachable(id, blockers);
  blockers.throw_if_any();
}

void check_way_back(const Survey& survey, Blockers& blockers) {
  std::vector<GpuUse> margins;
  for (const CudaProcess& process : survey.cuda) {
    for (const GpuUse& use : process.memory) margins.push_back({use.uuid, 0});
  }
  if (survey.inventory.shortages(margins).empty()) return;
  blockers.add({0, "the GPU is so full that the driver might not be able to put the job back",
                fmt::format("Free {} of GPU memory for each of the job's processes.",
                            format_size(kRestoreMarginBytes))});
}

void survey_gpu_use(Survey& survey, Blockers& blockers) {
  Blockers in_hand;
  check_not_in_hand(survey, in_hand);
  blockers.add(in_hand.list());
  if (!in_hand.empty()) return;

  survey.cuda_is_known = true;
  std::vector<ProcessId> candidates;
  for (const ProcessId& id : survey.processes) {
    const bool reachable = check_reachable(id, blockers);
    if (!cuda_library_of(id.pid)) continue;
    if (reachable) candidates.push_back(id);
    survey.cuda_is_known = survey.cuda_is_known && reachable;
  }
  if (candidates.empty()) return;
  survey.cuda_is_known &= blockers.attempt([&] {
    Driver::instance();
    const auto inventory = run_detached(Inventory::take);
    for (const ProcessId& id : candidates) {
      const auto found = as_cuda_process(id, survey.cuda, inventory);
      if (!found) continue;
      const auto& [process, state] = *found;
      if (state != GpuState::kRunning) {
        blockers.add({id.pid,
                      fmt::format("another tool has left process {} {}", id.pid, to_string(state)),
                      fmt::format("Run `ckpt recover --pid {}` first.", id.pid)});
      }
      survey.inventory = await_answer(inventory);
      survey.cuda.push_back(process);
    }
    blockers.add(shared_gpu_memory(survey.cuda, survey.inventory));
    check_way_back(survey, blockers);
  });
}

void look_again(Survey& survey) {
  survey.processes = survey_tree(survey.processes[0].pid).processes;
  std::promise<Inventory> known;
  known.set_value(survey.inventory);
  const std::shared_future<Inventory> inventory = known.get_future();
  for (const ProcessId& id : survey.processes) {
    if (survey.is_cuda(id) || !cuda_library_of(id.pid)) continue;
    refuse_if_unreachable(id);
    if (!as_cuda_process(id, survey.cuda, inventory)) continue;
    throw Error(
        Outcome::kUndone,
        fmt::format("process {} started to use CUDA while the job was being paused", id.pid),
        "Run the command again once the job has started all its processes.");
  }
}

void check_room_in_ram(const Survey& survey, const std::string& remedy, Blockers& blockers) {
  // The processes usually share one cgroup, so each must have room for all.
  for (const CudaProcess& process : survey.cuda) {
    const std::optional<AgentLink> agent = AgentLink::find(process.id.pid);
    const std::uint64_t room =
        spare_memory(process.id.pid) + (agent ? agent->status().kept_bytes : 0);
    if (room >= survey.gpu_bytes()) continue;
    blockers.add({process.id.pid,
                  fmt::format("the GPU's state needs {} of RAM, and the host or the cgroup of "
                              "process {} can spare {}",
                              format_size(survey.gpu_bytes()), process.id.pid, format_size(room)),
                  remedy});
  }
}

Manifest describe_job(const Survey& survey, SnapshotKind kind, const std::string& engine) {
  Manifest manifest{.kind = kind,
                    .created = fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr))),
                    .writer = "ckpt " CKPT_VERSION,
                    .engine = engine,
                    .host = describe_host()};
  manifest.host.driver = survey.inventory.driver_version;
  for (const Gpu& gpu : survey.inventory.gpus) manifest.host.gpus.push_back(gpu.info);
  // CRIU runs in the job's PID namespace, and a snapshot names processes as its images do.
  const auto name_of = [&](pid_t pid) { return kind == SnapshotKind::kJob ? inner_id(pid) : pid; };
  for (const pid_t pid : process_tree(survey.processes[0].pid)) {
    ProcessInfo& process = manifest.processes.emplace_back(ProcessInfo{
        name_of(pid), name_of(process_status(pid).value_or(ProcessStatus()).parent),
        static_cast<std::uint32_t>(keyed_number(proc_path(pid, "status"), "Uid").value_or(0)),
        command_of(pid), threads_of(pid)});
    std::transform(process.threads.begin(), process.threads.end(), process.threads.begin(),
                   name_of);

    for (const CudaProcess& cuda : survey.cuda) {
      if (cuda.id.pid != pid) continue;
      process.driver_thread = name_of(cuda.driver_thread);
      process.gpu_memory = cuda.memory;
    }
  }
  return manifest;
}

}  // namespace ckpt
