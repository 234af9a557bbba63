#include "core/gpu/nvml.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "core/format/limits.h"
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
                "Check that nvidia-smi works here.", ErrorId::kDriverFailed);
  }
}

template <typename... Subject>
std::string ask_text(const DriverLibrary& nvml, const char* function, Subject... subject) {
  std::array<char, 96> text{};
  ask(nvml, function, subject..., text.data(), static_cast<unsigned>(text.size()));
  return text.data();
}

std::map<pid_t, std::uint64_t> users_of(const DriverLibrary& nvml, Device device) {
  std::vector<ComputeProcess> processes(1024);
  auto count = static_cast<unsigned>(processes.size());
  ask(nvml, "nvmlDeviceGetComputeRunningProcesses_v3", device, &count, processes.data());
  std::map<pid_t, std::uint64_t> users;
  // NVML says "not available" with the largest number.
  for (const ComputeProcess& process : std::span(processes).first(count))
    users[static_cast<pid_t>(process.pid)] += std::min(process.bytes, kStreamBytesMax);
  return users;
}

bool is_divided(const DriverLibrary& nvml, Device device) {
  unsigned current = 0;
  unsigned pending = 0;
  return nvml.call("nvmlDeviceGetMigMode", device, &current, &pending) == 0 && current != 0;
}

void describe(const DriverLibrary& nvml, Device device, Gpu& gpu) {
  Memory memory{};
  PciInfo pci{};
  gpu.users = users_of(nvml, device);
  ask(nvml, "nvmlDeviceGetMemoryInfo_v2", device, &memory);
  ask(nvml, "nvmlDeviceGetPciInfo_v3", device, &pci);
  gpu.info = {ask_text(nvml, "nvmlDeviceGetUUID", device),
              ask_text(nvml, "nvmlDeviceGetName", device), memory.total};
  gpu.bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
  if (unsigned minor = 0; nvml.call("nvmlDeviceGetMinorNumber", device, &minor) == 0)
    gpu.device_node = fmt::format("/dev/nvidia{}", minor);
  gpu.free_bytes = memory.free;
  for (auto& [pid, bytes] : gpu.users) bytes = std::min(bytes, memory.used);
  // In some containers NVML lists no process at all.
  if (gpu.users.empty() && memory.used > 64 * kMiB) gpu.users[0] = memory.used;
}

void add(const DriverLibrary& nvml, Device device, unsigned number, Inventory& inventory) {
  Gpu gpu{.number = number};
  std::optional<Blocker> fault;
  try {
    describe(nvml, device, gpu);
  } catch (const Error& error) {
    fault = {0, fmt::format("GPU {} does not answer: {}", number, error.what()), error.remedy(),
             ErrorId::kDriverFailed};
  }
  // NVML does not tell how much room a part has, and a Restore without room loses the job.
  if (is_divided(nvml, device)) {
    fault = {0, fmt::format("GPU {} is divided by MIG, which ckpt does not support", number),
             "Run the job on a whole GPU.", ErrorId::kMig};
  }
  fault ? inventory.unusable.push_back({gpu, *fault}) : inventory.gpus.push_back(gpu);
}

// The answer does not change, and a command takes many inventories.
bool can_reach(const DriverLibrary& nvml, Device device, Device other) {
  constexpr int kRead = 0;  // NVML_P2P_CAPS_INDEX_READ
  static std::mutex mutex;
  static std::map<std::pair<Device, Device>, bool> answers;
  const std::lock_guard lock(mutex);
  const auto [answer, is_new] = answers.try_emplace({device, other});
  int obstacle = 0;
  if (is_new) {
    answer->second =
        nvml.call("nvmlDeviceGetP2PStatus", device, other, kRead, &obstacle) == 0 && obstacle == 0;
  }
  return answer->second;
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
  std::vector<Device> devices(count);
  for (unsigned i = 0; i < count; ++i) {
    // A container may count GPUs that it is not allowed to open.
    if (kNvml.call("nvmlDeviceGetHandleByIndex_v2", i, &devices[i]) != 0) continue;
    add(kNvml, devices[i], i, inventory);
  }
  for (Gpu& gpu : inventory.gpus) {
    for (const Gpu& other : inventory.gpus) {
      if (&other != &gpu && can_reach(kNvml, devices[gpu.number], devices[other.number]))
        gpu.info.peers.push_back(other.info.uuid);
    }
  }
  return inventory;
}

}  // namespace ckpt
