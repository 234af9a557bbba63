#pragma once

#include "core/gpu/cuda_process.h"
#include "core/gpu/gpu_host.h"

// Driver 580 checkpoints a process that has opened another's GPU memory, and can then never restore
// it. From driver 610, a job that was launched for it with a job file is exempt from these checks.
namespace ckpt {

/// A blocker for each process that has opened another's GPU memory.
std::vector<Blocker> imported_gpu_memory(GpuHost& host, const std::vector<CudaProcess>& cuda,
                                         const Inventory& inventory);

/// The same, and one for each other sign that a process shares GPU memory, in the job or outside.
std::vector<Blocker> shared_gpu_memory(GpuHost& host, const std::vector<CudaProcess>& cuda,
                                       const Inventory& inventory);

}  // namespace ckpt
