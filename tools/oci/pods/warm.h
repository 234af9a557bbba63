#pragma once

#include "tools/oci/pods/launch.h"

namespace ckpt {

/// For ckpt/warm: starts the container from the snapshot of one like it. If there is none, it
/// starts cold, and a minder saves it once its pod is ready, unless another has been saved by then.
void start_warm(const PodLaunch& launch);

}  // namespace ckpt
