#include "core/gpu/inventory.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/os/remote_memory.h"

namespace ckpt {

std::map<std::string, std::uint64_t> totals_of(const std::vector<GpuUse>& needs) {
  std::map<std::string, std::uint64_t> totals;
  for (const GpuUse& need : needs) totals[need.uuid] += need.bytes + kRestoreMarginBytes;
  return totals;
}

const Gpu* Inventory::find(const std::string& uuid) const {
  const auto gpu = std::ranges::find_if(gpus, [&](const Gpu& g) { return g.info.uuid == uuid; });
  return gpu == gpus.end() ? nullptr : &*gpu;
}

std::vector<GpuUse> Inventory::use_of(pid_t pid) const {
  std::vector<GpuUse> uses;
  for (const Gpu& gpu : gpus) {
    if (gpu.users.contains(pid)) uses.push_back({gpu.info.uuid, gpu.users.at(pid)});
  }
  if (!uses.empty()) return uses;
  for (const Gpu& gpu : gpus) {
    std::uint64_t unexplained = 0;
    for (const auto& [user, bytes] : gpu.users) unexplained += cuda_library_of(user) ? 0 : bytes;
    if (unexplained > 0) uses.push_back({gpu.info.uuid, unexplained});
  }
  return uses;
}

bool Inventory::names(pid_t pid) const {
  return std::ranges::any_of(gpus, [&](const Gpu& gpu) { return gpu.users.contains(pid); });
}

std::vector<Blocker> Inventory::objections_to(const std::vector<pid_t>& pids) const {
  const bool is_nowhere = std::ranges::all_of(pids, [&](pid_t pid) { return use_of(pid).empty(); });
  std::vector<Blocker> blockers;
  for (const UnusableGpu& one : pids.empty() ? std::vector<UnusableGpu>() : unusable) {
    const auto is_user = [&](pid_t pid) { return one.gpu.users.contains(pid); };
    if (is_nowhere || std::ranges::any_of(pids, is_user)) blockers.push_back(one.blocker);
  }
  return blockers;
}

std::vector<Blocker> Inventory::shortages(const std::vector<GpuUse>& needs) const {
  std::vector<Blocker> blockers;
  for (const auto& [uuid, bytes] : totals_of(needs)) {
    const Gpu* gpu = find(uuid);
    if (gpu == nullptr) {
      blockers.push_back({0, fmt::format("the job needs {}, which is not on this host", uuid),
                          "Bring the job back on the GPU that it was using.",
                          ErrorId::kGpuMismatch});
    } else if (gpu->free_bytes < bytes) {
      blockers.push_back({0,
                          fmt::format("{} has {} of GPU memory free, and the job needs {}", uuid,
                                      format_size(gpu->free_bytes), format_size(bytes)),
                          "Free memory on that GPU (nvidia-smi shows who has it), or wait for it "
                          "with --wait-gpu.",
                          ErrorId::kGpuFull});
    }
  }
  return blockers;
}

Inventory Inventory::without(const std::vector<GpuUse>& uses) const {
  Inventory then = *this;
  for (Gpu& gpu : then.gpus) {
    for (const GpuUse& use : uses) gpu.free_bytes += use.uuid == gpu.info.uuid ? use.bytes : 0;
  }
  return then;
}

std::optional<std::string> cuda_library_of(pid_t pid) {
  const std::vector<MemoryRegion> found = libraries_named(memory_map_of(pid), "libcuda.so");
  if (found.empty()) return std::nullopt;
  return found[0].path;
}

}  // namespace ckpt
