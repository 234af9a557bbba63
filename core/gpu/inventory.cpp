#include "core/gpu/inventory.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/base/wait.h"
#include "core/gpu/driver.h"

namespace ckpt {
namespace {

// NVML's own structs
struct Memory {
  unsigned version = 40U | 2U << 24U;  // its size, and 2
  std::uint64_t total = 0, reserved = 0, free = 0, used = 0;
};
struct PciInfo {
  std::array<char, 16> legacy_id;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> id;
};
struct ComputeProcess {
  unsigned pid;
  std::uint64_t bytes;
  unsigned gpu_instance, compute_instance;
};
using Device = void*;

template <typename... Arguments>
void ask(const DriverLibrary& nvml, const char* function, Arguments... arguments) {
  if (const int status = nvml.call(function, arguments...)) {
    throw Error(Outcome::kRefused, fmt::format("{} failed with error {}", function, status),
                "Check that nvidia-smi works here.");
  }
}

template <typename... Subject>
std::string ask_text(const DriverLibrary& nvml, const char* function, Subject... subject) {
  std::array<char, 96> text{};
  ask(nvml, function, subject..., text.data(), static_cast<unsigned>(text.size()));
  return text.data();
}

Gpu describe(const DriverLibrary& nvml, Device device) {
  Memory memory{};
  PciInfo pci{};
  std::vector<ComputeProcess> processes(1024);
  auto count = static_cast<unsigned>(processes.size());
  ask(nvml, "nvmlDeviceGetMemoryInfo_v2", device, &memory);
  ask(nvml, "nvmlDeviceGetPciInfo_v3", device, &pci);
  ask(nvml, "nvmlDeviceGetComputeRunningProcesses_v3", device, &count, processes.data());
  processes.resize(count);

  Gpu gpu{{ask_text(nvml, "nvmlDeviceGetUUID", device), ask_text(nvml, "nvmlDeviceGetName", device),
           memory.total},
          fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device),
          memory.free,
          {}};
  for (const ComputeProcess& process : processes) {
    // NVML says "not available" with the largest number.
    gpu.users[static_cast<pid_t>(process.pid)] += std::min(process.bytes, memory.used);
  }
  // In some containers NVML lists no process at all.
  if (processes.empty() && memory.used > 64 * kMiB) gpu.users[0] = memory.used;
  return gpu;
}

std::map<std::string, std::uint64_t> totals_of(const std::vector<GpuUse>& needs) {
  std::map<std::string, std::uint64_t> totals;
  for (const GpuUse& need : needs) totals[need.uuid] += need.bytes + kRestoreMarginBytes;
  return totals;
}

}  // namespace

Inventory Inventory::take() {
  static const DriverLibrary kNvml = [] {
    DriverLibrary nvml("libnvidia-ml.so.1");
    ask(nvml, "nvmlInit_v2");
    return nvml;
  }();
  Inventory inventory{ask_text(kNvml, "nvmlSystemGetDriverVersion"), {}};
  unsigned count = 0;
  ask(kNvml, "nvmlDeviceGetCount_v2", &count);
  for (unsigned i = 0; i < count; ++i) {
    Device device = nullptr;
    // A container may count GPUs that it is not allowed to open.
    if (kNvml.call("nvmlDeviceGetHandleByIndex_v2", i, &device) != 0) continue;
    inventory.gpus.push_back(describe(kNvml, device));
  }
  return inventory;
}

const Gpu* Inventory::find(const std::string& uuid) const {
  const auto gpu =
      std::find_if(gpus.begin(), gpus.end(), [&](const Gpu& g) { return g.info.uuid == uuid; });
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

std::vector<Blocker> Inventory::shortages(const std::vector<GpuUse>& needs) const {
  std::vector<Blocker> blockers;
  for (const auto& [uuid, bytes] : totals_of(needs)) {
    const Gpu* gpu = find(uuid);
    if (gpu == nullptr) {
      blockers.push_back({0, fmt::format("the job needs {}, which is not on this host", uuid),
                          "Bring the job back on the GPU that it was using."});
    } else if (gpu->free_bytes < bytes) {
      blockers.push_back({0,
                          fmt::format("{} has {} of GPU memory free, and the job needs {}", uuid,
                                      format_size(gpu->free_bytes), format_size(bytes)),
                          "Free memory on that GPU (nvidia-smi shows who has it), or wait for it "
                          "with --wait-gpu."});
    }
  }
  return blockers;
}

std::vector<HostLock> reserve_gpu_room(const std::vector<GpuUse>& needs, Duration patience) {
  const Clock::time_point deadline = Clock::now() + patience;
  const auto totals = totals_of(needs);
  WaitNotice lock_notice("another ckpt command to finish with the GPU");
  WaitNotice room_notice("free GPU memory");
  for (;; std::this_thread::sleep_for(5 * kPollInterval)) {
    std::vector<HostLock> locks;
    for (const auto& [uuid, bytes] : totals) {
      auto lock = HostLock::try_acquire("gpu-" + to_hex(hash_of(text_bytes(uuid))));
      if (lock) locks.push_back(std::move(*lock));
    }
    if (locks.size() < totals.size()) {
      lock_notice.tick();
      continue;
    }
    std::vector<Blocker> blockers = Inventory::take().shortages(needs);
    if (blockers.empty()) return locks;
    if (Clock::now() >= deadline || was_interrupted()) throw Error(std::move(blockers));
    room_notice.tick();
  }
}

}  // namespace ckpt
