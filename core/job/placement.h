#pragma once

#include <set>

#include "core/job/survey.h"
#include "core/os/namespaces.h"

// Whether a snapshot's job can run on this host, now, and where.
namespace ckpt {

struct PlacementRequest {
  bool clone = false;  ///< Beside a running original.
  std::optional<Path> network;
  /// The original is frozen, and will end if this copy runs.
  bool replaces_original = false;
};

struct Placement {
  Namespaces::Plan namespaces;
  Inventory inventory;  ///< Empty for a job without CUDA.
  GpuMap gpus;

  /// A blocker for each GPU that is too full for the job, even once `coming_free` is.
  std::vector<Blocker> shortages(const Manifest& manifest,
                                 const std::vector<GpuUse>& coming_free) const;
};

/// Adds all that is in the way, except a lack of GPU memory.
Placement plan_placement(const Snapshot& snapshot, const PlacementRequest& request,
                         const GpuChoice& gpus, Blockers& blockers);

/// The GPU memory that the job needs, on the GPUs that it had.
std::vector<GpuUse> gpu_needs(const Manifest& manifest);
/// The IDs of all its threads.
std::set<pid_t> pids_of(const Manifest& manifest);

}  // namespace ckpt
