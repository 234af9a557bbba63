#include "core/job/compatibility.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "core/base/log.h"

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
      } else if (thread == ::getppid() || thread == ::getpid()) {
        blockers.add({thread, fmt::format("ckpt itself happened to get the job's PID {}", thread),
                      "Run the command again."});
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

void keep_pids_free(const Manifest& manifest) {
  constexpr std::uint64_t kPidsWeMayUse = 1000;
  const Path counter = "/proc/sys/kernel/ns_last_pid";
  const std::uint64_t last = leading_number(read_text(counter).value_or("")).value_or(0);
  std::set<std::uint64_t> wanted;
  for (const ProcessInfo& process : manifest.processes) {
    wanted.insert(process.threads.begin(), process.threads.end());
  }
  std::uint64_t safe = last;
  for (const std::uint64_t pid : wanted) {
    if (pid > safe && pid <= safe + kPidsWeMayUse) safe = pid;
  }
  if (safe == last) return;
  try {
    write_all(open_file(counter, O_WRONLY).get(), text_bytes(std::to_string(safe)), counter);
  } catch (const Error& error) {
    log::detail(error.what());  // a collision is reported by check_pids_free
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
