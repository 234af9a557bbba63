#include "core/gpu/nvml.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/gpu/driver_library.h"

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

}  // namespace

Inventory read_inventory() {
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

}  // namespace ckpt
