#pragma once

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
    std::uint64_t total = 0;
    for (const GpuUse& use : memory) total += use.bytes;
    return total + total / 128;
  }
};

inline std::vector<pid_t> pids_of(const std::vector<CudaProcess>& processes) {
  std::vector<pid_t> pids;
  pids.reserve(processes.size());
  for (const CudaProcess& one : processes) pids.push_back(one.id.pid);
  return pids;
}

/// The GPU memory that `processes` use, one after the other.
inline std::vector<GpuUse> memory_of(const std::vector<CudaProcess>& processes) {
  std::vector<GpuUse> all;
  for (const CudaProcess& one : processes)
    all.insert(all.end(), one.memory.begin(), one.memory.end());
  return all;
}

}  // namespace ckpt
