#pragma once

#include "core/gpu/sharing.h"

namespace ckpt {

/// Asks the trackers, without touching the processes. The blockers are what could not be brought
/// back, and partners that are not among `cuda`.
TrackedSharing tracked_sharing(const std::vector<CudaProcess>& cuda);

}  // namespace ckpt
