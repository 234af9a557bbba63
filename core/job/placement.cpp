#include "core/job/placement.h"

#include <fmt/core.h>
#include <linux/capability.h>
#include <unistd.h>

#include <algorithm>

#include "core/job/journal.h"
#include "core/os/host.h"
#include "core/process/listeners.h"
#include "core/process/shared_files.h"

namespace ckpt {

namespace {

void check_kind_and_cpu(const Manifest& manifest, const HostInfo& here, Blockers& blockers) {
  if (manifest.kind != SnapshotKind::kJob) {
    blockers.add({0, "this is the GPU state of a suspended job, not a whole job",
                  fmt::format("Use `ckpt resume --pid {}`.", manifest.processes[0].pid)});
  }
  const std::set<std::string> present(here.cpu_features.begin(), here.cpu_features.end());
  std::string missing;
  for (const std::string& feature : manifest.host.cpu_features) {
    if (!present.contains(feature)) missing += " " + feature;
  }
  if (missing.empty()) return;
  blockers.add({0,
                fmt::format("the job was saved on the CPU \"{}\", and this host's \"{}\" lacks{}",
                            manifest.host.cpu, here.cpu, missing),
                "Restore on a host with the same CPU, or a newer one."});
}

void place_on_gpus(const Manifest& manifest, const GpuChoice& choice, Placement& placement,
                   Blockers& blockers) {
  placement.inventory = Inventory::take();
  const Inventory& here = placement.inventory;
  if (here.driver_version != manifest.host.driver) {
    blockers.add({0,
                  fmt::format("the job was saved with NVIDIA driver {}, and this host has {}",
                              manifest.host.driver, here.driver_version),
                  "Restore on a host with the same driver."});
  }
  placement.gpus = plan_gpu_map(manifest.host.gpus, gpu_needs(manifest), here, choice);
}

bool are_free(const std::set<pid_t>& pids) {
  // A job that has just ended holds them until its parent has noticed.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  const std::uint64_t limit =
      leading_number(read_text("/proc/sys/kernel/pid_max").value_or("")).value_or(~0ULL);
  const bool unheld = std::all_of(pids.begin(), pids.end(), [&](pid_t pid) {
    std::optional<ProcessStatus> holder;
    while ((holder = process_status(pid)) && holder->has_ended() && Clock::now() < deadline) {
      std::this_thread::sleep_for(kPollInterval);
    }
    return !holder && static_cast<std::uint64_t>(pid) < limit && !JobLock::is_held(pid);
  });
  // A number also stays taken for as long as it names a process group or a session.
  const std::vector<std::string> others = list_directory("/proc");
  return unheld && std::none_of(others.begin(), others.end(), [&](const std::string& name) {
           const auto other = process_status(static_cast<pid_t>(leading_number(name).value_or(0)));
           return other && (pids.contains(other->group) || pids.contains(other->session));
         });
}

void check_original_is_gone(const ProcessInfo& root, Blockers& blockers) {
  if (command_of(root.pid) != root.command || root.command.empty()) return;
  blockers.add({root.pid,
                fmt::format("the job is still running: its PID {} is taken by {}", root.pid,
                            root.command[0]),
                "End it first, or add --clone to run a copy beside it."});
}

void place_listeners(const Manifest& manifest, Namespaces::Plan& plan, Blockers& blockers) {
  std::vector<Listener> exposed;
  for (const Listener& listener : manifest.listeners) {
    const auto entry = plan.isolated ? temporary_entry_of(listener) : std::nullopt;
    const auto is_within = [&](const NeededFile& file) {
      return (file.path + "/").starts_with((*entry / "").native());
    };
    if (listener.port != 0) plan.addresses.insert(listener.address);
    if (entry &&
        std::none_of(manifest.needed_files.begin(), manifest.needed_files.end(), is_within)) {
      plan.hidden.insert(*entry);
    } else if (!plan.isolated || plan.network || is_socket_file(listener)) {
      exposed.push_back(listener);
    }
  }
  Namespaces::create({.network = plan.network}).run([&] {
    blockers.add(taken_addresses(exposed));
  });
}

}  // namespace

Placement plan_placement(const Snapshot& snapshot, const PlacementRequest& request,
                         const GpuChoice& gpus, Blockers& blockers) {
  const Manifest& manifest = snapshot.manifest;
  Placement placement{
      {.root = manifest.processes[0].pid, .isolated = request.clone, .network = request.network}};
  check_kind_and_cpu(manifest, describe_host(), blockers);
  if (manifest.kind != SnapshotKind::kJob) return placement;
  if (!has_capability(CAP_SYS_TIME) && ::access("/proc/self/ns/time", F_OK) == 0) {
    blockers.add({0, "ckpt lacks CAP_SYS_TIME, which CRIU needs to give the job its clock back",
                  "Run it with sudo; in a container, add --cap-add SYS_TIME."});
  }

  if (!request.clone && !request.network && !request.replaces_original) {
    check_original_is_gone(manifest.processes[0], blockers);
  }
  blockers.attempt([&] { place_listeners(manifest, placement.namespaces, blockers); });
  blockers.add(
      unusable_files(manifest, (request.clone || request.network) && !request.replaces_original));
  if (!request.clone) blockers.add(contested_shared_files(snapshot));
  if (request.clone || !are_free(pids_of(manifest))) {
    placement.namespaces.free_pids = pids_of(manifest);
  }
  if (!manifest.host.driver.empty()) {
    blockers.attempt([&] { place_on_gpus(manifest, gpus, placement, blockers); });
  } else if (!gpus.chosen.empty()) {
    blockers.add({0, "--gpu was given, and the job does not use CUDA", "Leave it out."});
  }
  return placement;
}

std::vector<Blocker> Placement::shortages(const Manifest& manifest,
                                          const std::vector<GpuUse>& coming_free) const {
  Inventory then = inventory;
  for (Gpu& gpu : then.gpus) {
    for (const GpuUse& use : coming_free)
      gpu.free_bytes += use.uuid == gpu.info.uuid ? use.bytes : 0;
  }
  return then.shortages(moved(gpu_needs(manifest), gpus));
}

std::vector<GpuUse> gpu_needs(const Manifest& manifest) {
  std::vector<GpuUse> needs;
  for (const ProcessInfo& process : manifest.processes) {
    needs.insert(needs.end(), process.gpu_memory.begin(), process.gpu_memory.end());
  }
  return needs;
}

std::set<pid_t> pids_of(const Manifest& manifest) {
  std::set<pid_t> pids;
  for (const ProcessInfo& process : manifest.processes) {
    pids.insert(process.pid);
    pids.insert(process.threads.begin(), process.threads.end());
  }
  return pids;
}

}  // namespace ckpt
