#pragma once

#include "core/gpu/cuda_process.h"

// Where NVML's PIDs are not ours, as in some containers, all that is known is how much the unknown
// processes use together. A job's processes come back together, so only their sum must be right,
// and it must never be too small.
namespace ckpt {

/// Sets the memory of each process. Those that NVML does not name get equal shares of that sum.
void share_out(const Inventory& inventory, std::vector<CudaProcess>& processes);

/// Takes other jobs' memory out of those shares, once the processes have left the GPUs. `images`
/// are the sizes of their images, which are no smaller than what they used.
void narrow_shares(const Inventory& before, const Inventory& after,
                   const std::vector<std::uint64_t>& images, std::vector<CudaProcess>& processes);

}  // namespace ckpt
