#pragma once

#include "core/base/ranges.h"
#include "core/gpu/gpu_map.h"
#include "core/os/procfs.h"

namespace ckpt {

/// A process that runs CUDA itself.
struct CudaProcess {
  ProcessId id;
  pid_t driver_thread = 0;
  std::vector<GpuUse> memory;
  std::uint32_t stream = 0;  ///< Of its GPU image, if that is streamed.
  ProcessId holder;          ///< Keeps its tracked memory on the card during a save.

  /// An image has the GPU memory in use, and a little more.
  std::uint64_t image_bytes_estimate() const {
    const std::uint64_t total = sum_of(memory, &GpuUse::bytes);
    return total + total / 128;
  }
};

inline std::vector<pid_t> pids_of(const std::vector<CudaProcess>& processes) {
  return transformed(processes, [](const CudaProcess& one) { return one.id.pid; });
}

/// The GPU memory that `processes` use, one after the other.
inline std::vector<GpuUse> memory_of(const std::vector<CudaProcess>& processes) {
  std::vector<GpuUse> all;
  for (const CudaProcess& one : processes)
    all.insert(all.end(), one.memory.begin(), one.memory.end());
  return all;
}

}  // namespace ckpt
