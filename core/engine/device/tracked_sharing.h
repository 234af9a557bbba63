#pragma once

#include "core/gpu/sharing.h"

namespace ckpt {

/// Asks the trackers, without touching the processes. The blockers are what could not be brought
/// back, and partners that are not among `cuda`.
TrackedSharing tracked_sharing(const std::vector<CudaProcess>& cuda);

/// The process `pid` and all that share GPU memory with it, directly or not, as far as they can be
/// found. None if it has no tracker.
std::set<pid_t> tracked_circle_of(pid_t pid);

}  // namespace ckpt
