#include "core/job/preflight/restore_checks.h"

#include <fmt/core.h>

#include "core/job/preflight/places_in_use.h"

namespace ckpt {
namespace {

void place_on_gpus(const Context& context, const Manifest& manifest, const GpuChoice& choice,
                   Placement& placement, Blockers& blockers) {
  const Inventory& here = placement.inventory = context.gpus.inventory();
  if (here.driver_version != manifest.host.driver) {
    blockers.add({0,
                  fmt::format("the job was saved with NVIDIA driver {}, and this host has {}",
                              manifest.host.driver, here.driver_version),
                  "Restore on a host with the same driver.", ErrorId::kDriverMismatch});
  }
  placement.gpus = plan_gpu_map(manifest.host.gpus, gpu_needs(manifest), here, choice);
  placement.needs = moved(gpu_needs(manifest), placement.gpus);
}

}  // namespace

Placement check_restore(const Context& context, const Snapshot& snapshot, const RestoreSite& site,
                        const GpuChoice& gpus, Blockers& blockers) {
  const Manifest& manifest = snapshot.manifest;
  if (manifest.kind != SnapshotKind::kJob) {
    blockers.add({0, "this is the GPU state of a suspended job, not a whole job",
                  fmt::format("Use `ckpt resume --pid {}`.", manifest.processes[0].pid),
                  ErrorId::kWrongSnapshot});
    return {};
  }
  context.criu.find_in_background();
  Placement placement{check_for_restore(context.pipeline, snapshot, site, context.privileges,
                                        JobLock::is_held, blockers)};
  blockers.attempt([&] {
    if (site.container) return;  // its root is new, and has only what the image has
    placement.files = compare_saved_files(context.pipeline, snapshot, site);
    blockers.add(objections_to(placement.files, site));
    if (site.replaces_files) blockers.add(places_in_the_way(context, snapshot, placement.files));
  });
  if (!manifest.host.driver.empty()) {
    blockers.attempt([&] { place_on_gpus(context, manifest, gpus, placement, blockers); });
  } else if (!gpus.chosen.empty()) {
    blockers.add({0, "--gpu was given, and the job does not use CUDA", "Leave it out.",
                  ErrorId::kGpuMismatch});
  }
  blockers.attempt([&] { context.criu.version(); });
  return placement;
}

std::vector<Blocker> Placement::shortages(const std::vector<GpuUse>& coming_free) const {
  Inventory then = inventory;
  for (Gpu& gpu : then.gpus) {
    for (const GpuUse& use : coming_free)
      gpu.free_bytes += use.uuid == gpu.info.uuid ? use.bytes : 0;
  }
  return then.shortages(needs);
}

std::vector<GpuUse> gpu_needs(const Manifest& manifest) {
  std::vector<GpuUse> needs;
  for (const ProcessInfo& process : manifest.processes) {
    needs.insert(needs.end(), process.gpu_memory.begin(), process.gpu_memory.end());
  }
  return needs;
}

}  // namespace ckpt
