#include "core/job/migration/arrival_fill.h"

#include "core/engine/device/side/side_fill.h"
#include "core/job/preflight/gpu_placement.h"

namespace ckpt {
namespace {

// The job runs on meanwhile, perhaps on this very GPU, and may want more of it.
constexpr std::uint64_t kCardPerHeadroom = 8;

}  // namespace

FilledBlocks fill_for_arrival(GpuHost& host, Pipeline& pipeline, const Snapshot& sent,
                              const GpuChoice& choice) {
  const Manifest& job = sent.manifest;
  // Its room is the arbiter's to give.
  if (std::ranges::any_of(job.processes, &ProcessInfo::shares_gpus)) return {};
  host.load();
  const Inventory here = host.inventory();
  const GpuMap map = plan_gpu_map(job.host.gpus, gpu_needs(job), here, choice);
  std::vector<GpuUse> needs = moved(gpu_needs(job), map);
  for (const Gpu& gpu : here.gpus) {
    const auto is_this = [&](const GpuUse& use) { return use.uuid == gpu.info.uuid; };
    const auto need = std::ranges::find_if(needs, is_this);
    if (need != needs.end() && !gpu.users.empty() && std::ranges::any_of(gpu_needs(job), is_this))
      need->bytes += gpu.info.total_bytes / kCardPerHeadroom;
  }
  SideFill fill(host, pipeline, {sent.chunks, job.streams, here, map, needs});
  fill.finish(nullptr);
  return fill.take_blocks(nullptr);
}

}  // namespace ckpt
