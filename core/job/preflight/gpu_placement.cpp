#include "core/job/preflight/gpu_placement.h"

#include <fmt/core.h>

namespace ckpt {

GpuPlacement place_on_gpus(const Context& context, const Manifest& manifest,
                           const std::vector<std::string>& chosen,
                           const std::vector<GpuUse>& filled, Blockers& blockers) {
  GpuPlacement placement;
  if (manifest.host.driver.empty()) {
    if (!chosen.empty()) {
      blockers.add({0, "--gpu was given, and the job does not use CUDA", "Leave it out.",
                    ErrorId::kGpuMismatch});
    }
    return placement;
  }
  blockers.attempt([&] {
    const Inventory& here = placement.inventory = context.gpus.inventory().without(filled);
    if (here.driver_version != manifest.host.driver) {
      blockers.add({0,
                    fmt::format("the job was saved with NVIDIA driver {}, and this host has {}",
                                manifest.host.driver, here.driver_version),
                    "Restore on a host with the same driver.", ErrorId::kDriverMismatch});
    }
    placement.gpus = plan_gpu_map(manifest.host.gpus, gpu_needs(manifest), here,
                                  {chosen, context.tuning.visible_gpus});
    blockers.add(lost_peer_access(manifest.host.gpus, gpu_needs(manifest), here, placement.gpus));
    // The arbiter makes room for such a job, once it exists.
    if (std::ranges::none_of(manifest.processes, &ProcessInfo::shares_gpus))
      placement.needs = moved(gpu_needs(manifest), placement.gpus);
  });
  return placement;
}

std::vector<Blocker> GpuPlacement::shortages(const std::vector<GpuUse>& coming_free) const {
  return inventory.without(coming_free).shortages(needs);
}

std::vector<GpuUse> gpu_needs(const Manifest& manifest) {
  std::vector<GpuUse> needs;
  for (const ProcessInfo& process : manifest.processes) {
    needs.insert(needs.end(), process.gpu_memory.begin(), process.gpu_memory.end());
  }
  return needs;
}

}  // namespace ckpt
