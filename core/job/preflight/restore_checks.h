#pragma once

#include "core/job/context.h"
#include "core/process/saved_files/comparison.h"

// Whether a snapshot's job can run on this host, now, and where. `restore` and a migration's target
// enforce this list, and `check` prints it.
namespace ckpt {

struct Placement {
  Namespaces::Plan namespaces;
  Inventory inventory;  ///< Empty for a job without CUDA.
  GpuMap gpus;
  std::vector<GpuUse> needs;  ///< Of GPU memory, on the GPUs that the job is to get.
  FileDifferences files;

  /// A blocker for each GPU that is too full for the job, even once `coming_free` is.
  std::vector<Blocker> shortages(const std::vector<GpuUse>& coming_free = {}) const;
};

/// Adds all that is in the way, except a lack of GPU memory, which a restore may wait out.
Placement check_restore(const Context& context, const Snapshot& snapshot, const RestoreSite& site,
                        const GpuChoice& gpus, Blockers& blockers);

/// The GPU memory that the job needs, on the GPUs that it had.
std::vector<GpuUse> gpu_needs(const Manifest& manifest);

}  // namespace ckpt
