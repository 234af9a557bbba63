#include "core/job/compatibility.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace ckpt {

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

void check_gpus(const Manifest& manifest, const Inventory& here, Blockers& blockers) {
  if (here.driver_version != manifest.host.driver) {
    blockers.add({0,
                  fmt::format("the job was saved with NVIDIA driver {}, and this host has {}",
                              manifest.host.driver, here.driver_version),
                  "Restore on a host with the same driver."});
  }
  const std::vector<GpuUse> needs = gpu_needs(manifest);
  for (const GpuInfo& saved : manifest.host.gpus) {
    const Gpu* same = here.find(saved.uuid);
    if ((same != nullptr && same->info.name == saved.name) ||
        std::none_of(needs.begin(), needs.end(),
                     [&](const GpuUse& need) { return need.uuid == saved.uuid; })) {
      continue;
    }
    std::string found;
    for (const Gpu& gpu : here.gpus) {
      found += fmt::format("{}{} ({})", found.empty() ? "" : ", ", gpu.info.name, gpu.info.uuid);
    }
    blockers.add({0,
                  fmt::format("the job was saved on {} ({}), and this host has {}", saved.name,
                              saved.uuid, found.empty() ? "no GPU" : found),
                  "Restore on the GPU that the job was saved on."});
  }
}

void check_pids_free(const Manifest& manifest, Blockers& blockers) {
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(3);
  for (const ProcessInfo& process : manifest.processes) {
    for (const pid_t thread : process.threads) {
      std::optional<ProcessStatus> holder;
      while ((holder = process_status(thread)) && holder->has_ended() && Clock::now() < deadline) {
        std::this_thread::sleep_for(kPollInterval);
      }
      if (!holder) continue;
      if (holder->has_ended()) {
        blockers.add({thread, fmt::format("the job's PID {} is held by a zombie", thread),
                      fmt::format("Have its parent, process {}, wait for it.", holder->parent)});
      } else {
        const std::vector<std::string> command = command_of(thread);
        blockers.add({thread,
                      fmt::format("the job's PID {} is taken by {}", thread,
                                  command.empty() ? "another process" : command[0]),
                      "If the job is still running, end it first. Otherwise restore in a new PID "
                      "namespace: unshare --pid --fork --mount-proc ckpt restore --wait ..."});
      }
      break;
    }
  }
}

std::vector<GpuUse> gpu_needs(const Manifest& manifest) {
  std::vector<GpuUse> needs;
  for (const ProcessInfo& process : manifest.processes) {
    needs.insert(needs.end(), process.gpu_memory.begin(), process.gpu_memory.end());
  }
  return needs;
}

}  // namespace ckpt
