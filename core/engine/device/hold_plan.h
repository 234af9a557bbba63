#pragma once

#include <functional>

#include "core/engine/device/tracker_link.h"

namespace ckpt {

/// How a job that is to run on keeps its memory on the card. On the way back each allocation is
/// copied to new memory. The old memory is then freed, or stays as a shadow, from which its new
/// chunks are saved behind the running job.
struct HoldPlan {
  /// Allocations that are moved together, and fit in the free memory together.
  struct Batch {
    std::uint32_t first = 0;
    std::uint32_t count = 0;
  };

  std::vector<Batch> batches;
  std::vector<bool> is_shadowed;  ///< By allocation.
  /// The chunks that must leave the GPU during the pause, since they get no shadows, and all the
  /// others.
  std::vector<std::uint32_t> early_chunks;
  std::vector<std::uint32_t> late_chunks;
};

/// How much of a GPU's free memory shadows may take. The rest is for the copying, and for the job.
std::uint64_t room_for_shadows(std::uint64_t free_bytes, std::uint64_t total_bytes);

/// Nothing if some memory cannot be exported, or a GPU has no room to copy it. `gpus` has the free
/// memory that is this process's to use. `is_new` says whether a chunk's bytes must be sent. Other
/// processes do not wait for shadows when they run out of memory, so there are none if `is_shared`.
/// Nor are there any for the first `ram_chunks`, which a SideDrain takes at no cost to the job.
std::optional<HoldPlan> plan_hold(const ChunkTable& table, std::span<const tracker::GpuStatus> gpus,
                                  bool is_shared,
                                  const std::function<bool(std::uint32_t chunk)>& is_new,
                                  std::size_t ram_chunks = 0);

}  // namespace ckpt
