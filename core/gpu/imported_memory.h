#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <vector>

namespace ckpt {

/// The bytes of other processes' GPU memory that each of `pids` has opened, through CUDA IPC or a
/// shareable handle. Neither /proc nor NVML shows these, so this asks NVIDIA's kernel module, about
/// the GPUs that read_inventory() has opened. It leaves out a process that has none, and all of
/// them if the module does not understand the question.
std::map<pid_t, std::uint64_t> imported_gpu_bytes(const std::vector<pid_t>& pids);

}  // namespace ckpt
