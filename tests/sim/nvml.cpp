// A simulated libnvidia-ml.so.1, with one GPU. See sim_gpu.h.

#include <array>
#include <cstring>
#include <utility>

#include "tests/sim/sim_gpu.h"

namespace {

struct ComputeProcess {
  unsigned pid;
  std::uint64_t bytes;
  unsigned gpu_instance, compute_instance;
};

int answer(const std::string& text, char* into, unsigned size) {
  into[text.copy(into, size - 1)] = '\0';
  return 0;
}

}  // namespace

extern "C" {

int nvmlInit_v2() { return sim::has("") ? 0 : 9; }

int nvmlSystemGetDriverVersion(char* into, unsigned size) {
  return answer(sim::text("driver", "580.0.sim"), into, size);
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = nullptr;
  return index == 0 ? 0 : 2;
}

int nvmlDeviceGetName(void* /*device*/, char* into, unsigned size) {
  return answer(sim::text("name", "Simulated GPU"), into, size);
}

int nvmlDeviceGetUUID(void* /*device*/, char* into, unsigned size) {
  return answer(sim::text("uuid", "GPU-00000000-0000-0000-0000-000000000001"), into, size);
}

int nvmlDeviceGetMemoryInfo_v2(void* /*device*/, std::array<std::uint64_t, 5>* memory) {
  const std::uint64_t free = sim::free_bytes();
  *memory = {0, sim::total_bytes(), 0, free, sim::total_bytes() - free};
  return 0;
}

int nvmlDeviceGetPciInfo_v3(void* /*device*/, void* info) {
  std::memset(info, 0, 68);
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*device*/, unsigned* count,
                                            ComputeProcess* processes) {
  auto users = sim::users();
  if (sim::has("hide-processes")) users.clear();
  if (users.size() > std::exchange(*count, users.size())) return 7;
  for (const auto& [pid, bytes] : users) *processes++ = {pid, bytes, 0, 0};
  return 0;
}
}
