#include "core/engine/gpu_job.h"

#include <fmt/core.h>

#include "core/os/host.h"

namespace ckpt {

std::vector<CudaProcess> GpuJob::living() const {
  std::vector<CudaProcess> alive = processes;
  std::erase_if(alive, [](const CudaProcess& process) { return !is_viable(process.id); });
  return alive;
}

void GpuJob::place_near(const Inventory& inventory, Pipeline& pipeline) {
  cpu_set_t near_any{};
  for (const CudaProcess& process : processes) {
    cpu_set_t& near = near_cpus[process.stream] = {};
    for (const GpuUse& use : moved(process.memory, map)) {
      const Gpu* gpu = inventory.find(use.uuid);
      const auto cpus = gpu != nullptr ? cpus_near_device(gpu->bus_id) : std::nullopt;
      if (cpus) CPU_OR(&near, &near, &*cpus);
    }
    CPU_OR(&near_any, &near_any, &near);
  }
  pipeline.confine_to(near_any);
}

cpu_set_t GpuJob::cpus_near(const CudaProcess& process) const {
  return near_cpus.contains(process.stream) ? near_cpus.at(process.stream) : cpu_set_t();
}

std::vector<StreamInfo> image_streams_of(const GpuJob& job) {
  return transformed(job.processes, [](const CudaProcess& process) {
    const pid_t pid = inner_id(process.id.pid);
    return StreamInfo{StreamKind::kGpuImage, fmt::format("gpu-{}", pid), pid};
  });
}

bool note_death(std::exception_ptr& death, const std::function<void()>& step) {
  try {
    step();
    return false;
  } catch (const Error& error) {
    if (error.outcome() != Outcome::kDied) throw;
    death = std::current_exception();
    return true;
  }
}

}  // namespace ckpt
