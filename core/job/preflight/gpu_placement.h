#pragma once

#include "core/job/context.h"

namespace ckpt {

/// Which of this host's GPUs a snapshot's job is to get. Empty for a job without CUDA.
struct GpuPlacement {
  Inventory inventory;
  GpuMap gpus;
  std::vector<GpuUse> needs;  ///< What must be free on those GPUs before the job is built.

  /// A blocker for each GPU that is too full for the job, even once `coming_free` is.
  std::vector<Blocker> shortages(const std::vector<GpuUse>& coming_free = {}) const;
};

/// Adds what is wrong with the driver or the GPUs, other than a lack of memory. `chosen` is --gpu.
/// Memory that has been `filled` for the job counts as free.
GpuPlacement place_on_gpus(const Context& context, const Manifest& manifest,
                           const std::vector<std::string>& chosen,
                           const std::vector<GpuUse>& filled, Blockers& blockers);

/// The GPU memory that the job needs, on the GPUs that it had.
std::vector<GpuUse> gpu_needs(const Manifest& manifest);

}  // namespace ckpt
