// A simulated libnvidia-ml.so.1. See sim_gpu.h.

#include <array>
#include <cstring>
#include <utility>

#include "tests/sim/sim_gpu.h"

namespace {

using Device = std::uintptr_t;

struct ComputeProcess {
  unsigned pid;
  std::uint64_t bytes;
  unsigned gpu_instance, compute_instance;
};

int control_device = -1;

int answer(const std::string& text, char* into, unsigned size) {
  into[text.copy(into, size - 1)] = '\0';
  return 0;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  if (control_device < 0 && sim::has("")) control_device = sim::open_control_device();
  return control_device >= 0 ? 0 : 9;
}

int nvmlShutdown() { return ::close(std::exchange(control_device, -1)); }

int nvmlSystemGetDriverVersion(char* into, unsigned size) {
  return answer(sim::text("driver", "580.0.sim"), into, size);
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = sim::gpu_count();
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device* device) {
  *device = index;
  return index < sim::gpu_count() ? 0 : 2;
}

int nvmlDeviceGetName(Device /*device*/, char* into, unsigned size) {
  return answer(sim::text("name", "Simulated GPU"), into, size);
}

int nvmlDeviceGetUUID(Device device, char* into, unsigned size) {
  return std::snprintf(into, size, "GPU-00000000-0000-0000-0000-%012x", sim::uuid_of(device)) > 0
             ? 0
             : 1;
}

int nvmlDeviceGetMinorNumber(Device device, unsigned* minor) {
  *minor = device;
  return 0;
}

int nvmlDeviceGetMigMode(Device device, unsigned* current, unsigned* pending) {
  *current = *pending = sim::has("mig-" + std::to_string(device)) ? 1 : 0;
  return 0;
}

int nvmlDeviceGetMemoryInfo_v2(Device device, std::array<std::uint64_t, 5>* memory) {
  if (sim::has("broken-" + std::to_string(device))) return 15;  // it has fallen off the bus
  const std::uint64_t free = sim::free_bytes(device);
  *memory = {0, sim::total_bytes(), 0, free, sim::total_bytes() - free};
  return 0;
}

int nvmlDeviceGetP2PStatus(Device device, Device other, int /*capability*/, int* status) {
  const std::uint64_t group = sim::number("peer-group", sim::gpu_count());
  *status = device / group == other / group ? 0 : 3;  // the topology does not allow it
  return 0;
}

int nvmlDeviceGetPciInfo_v3(Device device, std::array<unsigned, 17>* info) {
  *info = {};
  info->at(5) = static_cast<unsigned>(device);  // the bus
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned* count,
                                            ComputeProcess* processes) {
  auto users = sim::users(device);
  const auto mapped_by = [&](unsigned pid) {
    return sim::mapped_bytes(sim::mapped_file_prefix(device) +
                             sim::identity_of(std::to_string(pid)) + "-");
  };
  // A process is also on the GPUs after its first on which it has made memory.
  for (unsigned gpu = 0; gpu < sim::gpu_count(); ++gpu) {
    for (const auto& entry : gpu != device ? sim::users(gpu) : decltype(users)()) {
      if (mapped_by(entry.first) > 0) users.emplace(entry.first, sim::kContextBytes);
    }
  }
  if (sim::has("hide-processes")) users.clear();
  if (users.size() > std::exchange(*count, users.size())) return 7;
  for (const auto& [pid, bytes] : users) *processes++ = {pid, bytes + mapped_by(pid), 0, 0};
  return 0;
}
}
