#pragma once

#include "core/job/context.h"

// What a checkpointed process needs of the GPUs, when no journal says.
namespace ckpt {

/// No less than the GPU memory that the process held.
std::uint64_t image_bound_of(const Context& context, pid_t pid);

/// Notes what a process holds as it leaves its GPUs, if the state directory can be written.
void note_gpu_needs(const CudaProcess& process);
std::optional<std::vector<GpuUse>> noted_gpu_needs(ProcessId id);
/// Removes that note, and those of processes that have ended.
void forget_gpu_needs(ProcessId id);

/// Its bound on each GPU that the process may have had: those of its CUDA_VISIBLE_DEVICES.
std::vector<GpuUse> possible_gpu_needs(const Context& context, pid_t pid);

/// Those of them, after `map`, without which a restore is hopeless.
std::vector<GpuUse> least_gpu_needs(const Context& context, pid_t pid, const GpuMap& map);

}  // namespace ckpt
