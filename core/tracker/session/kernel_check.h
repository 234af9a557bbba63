#pragma once

#include "core/tracker/memory/gpus.h"

namespace ckpt::tracker {

/// Has a GPU encode, decode and hash a chunk with every kind of tile, and fails with kWrongKernels
/// unless it comes back the same. The driver compiles the kernels itself, for GPUs that they may
/// never have run on, and a job's only state is about to depend on them.
Failure check_kernels(Gpus& gpus, std::uint32_t gpu);

}  // namespace ckpt::tracker
