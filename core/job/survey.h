#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/engine/stream_engine.h"
#include "core/base/blockers.h"
#include "core/job/context.h"

// Looking at a running job without touching it.
namespace ckpt {

struct Survey {
  std::vector<ProcessId> processes;  ///< The root first.
  std::vector<CudaProcess> cuda;
  bool cuda_is_known = false;  ///< No blocker kept the driver from being asked.
  Inventory inventory;         ///< Empty for a job without CUDA.

  std::vector<pid_t> pids() const;
  bool is_cuda(ProcessId id) const;
  std::uint64_t gpu_bytes() const;
  std::uint64_t host_bytes() const;
};

/// The live process `pid` and its descendants. Refuses if there is no such process.
Survey survey_tree(pid_t pid);

/// Adds what keeps this process from working on others; `with_criu` needs more than the rest.
void check_privileges(bool with_criu, Blockers& blockers);
void require_privileges(bool with_criu);

/// Adds what would make a driver call hang or a ptrace call fail. False if there is any.
bool check_reachable(ProcessId id, Blockers& blockers);
/// Throws the same, unless the process is ending.
void refuse_if_unreachable(ProcessId id);

/// Adds what keeps the job from being paused at all, and finds its CUDA processes.
void survey_gpu_use(Survey& survey, Blockers& blockers);

/// Adds a blocker if a GPU is so full that the job would not be let back onto it.
void check_way_back(const Survey& survey, Blockers& blockers);

/// Brings the list of processes up to date. Throws if another has started to use CUDA.
void look_again(Survey& survey);

inline constexpr const char* kUseStreamEngine = "Use the stream engine, or raise the memory limit.";

/// Adds a blocker for each process that may not take as much RAM as it holds GPU memory.
void check_room_in_ram(const Survey& survey, const std::string& remedy, Blockers& blockers);

/// The manifest of a snapshot of the job as it is now, except for its streams and files.
Manifest describe_job(const Survey& survey, SnapshotKind kind, const std::string& engine);

}  // namespace ckpt
