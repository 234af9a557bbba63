#pragma once

#include <set>

#include "core/gpu/cuda_process.h"
#include "core/gpu/gpu_host.h"

// Driver 580 checkpoints a process that has opened another's GPU memory, and can then never restore
// it. Driver 610 can, by way of a job file, which a snapshot does not include.
namespace ckpt {

/// What the trackers in a job's processes know of its shared memory.
struct TrackedSharing {
  std::set<pid_t> tracked;
  std::set<pid_t> partners;  ///< Those that lend or borrow, which only the device engine can take.
  std::vector<Blocker> blockers;
};

/// A blocker for each process whose driver keeps part of its state in a job file.
std::vector<Blocker> job_files(const std::vector<CudaProcess>& cuda, const Inventory& inventory);

/// A blocker for each process that has opened another's GPU memory.
std::vector<Blocker> imported_gpu_memory(GpuHost& host, const std::vector<pid_t>& pids);

/// The trackers' blockers, and one for each job file, and for each import that they do not know.
std::vector<Blocker> unrestorable_imports(GpuHost& host, const std::vector<CudaProcess>& cuda,
                                          const Inventory& inventory, const TrackedSharing& known);

/// A blocker for each other sign that a process shares GPU memory in such a way, or with a process
/// outside the job.
std::vector<Blocker> signs_of_sharing(const std::vector<CudaProcess>& cuda,
                                      const Inventory& inventory, const TrackedSharing& known);

/// For a job that shares GPU memory with a process outside it.
inline constexpr const char* kIncludeAllSharers =
    "Give the PID of a process that has all of them among its descendants, such as torchrun. Or "
    "have "
    "--before end the sharing.";

}  // namespace ckpt
