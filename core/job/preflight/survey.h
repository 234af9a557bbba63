#pragma once

#include <vector>

#include "core/job/context.h"
#include "core/job/kinds.h"

// Looking at a running job without touching it.
namespace ckpt {

struct Survey {
  std::vector<ProcessId> processes;   ///< The root first.
  std::vector<ProcessId> stopped;     ///< Those of them that a signal has stopped.
  std::map<pid_t, int> stop_signals;  ///< For each of those, as in ProcessStatus.
  std::vector<CudaProcess> cuda;
  bool is_locked = false;      ///< This command has their JobLock.
  bool cuda_is_known = false;  ///< No blocker kept the driver from being asked.
  TrackedSharing sharing;
  Inventory inventory;     ///< Empty for a job without CUDA.
  JobResources resources;  ///< Only where the verb needs them.
  /// The journal of a job that is suspended, if the verb takes it as it is.
  std::optional<Journal> suspension;
  bool has_other_nodes = false;  ///< They are being saved with it.

  std::vector<pid_t> pids() const;
  bool is_cuda(ProcessId id) const;
  /// What has to leave the GPUs.
  std::uint64_t gpu_bytes() const;
  /// About what a snapshot of the job holds, before compression.
  std::uint64_t total_bytes() const;
};

/// The live process `pid` and its descendants. Refuses if there is no such process.
Survey survey_tree(pid_t pid);

/// Adds a blocker if the job is suspended, or a command on it is unfinished.
void check_no_journal(const Context& context, const Survey& survey, Blockers& blockers);
/// Why a job cannot be suspended.
Blocker without_cuda(pid_t pid);

/// Adds what keeps the job from being paused at all, and finds its CUDA processes.
void survey_gpu_use(const Context& context, Survey& survey, Blockers& blockers);

/// Brings the list of processes up to date. Throws if another has started to use CUDA.
void refresh_processes(const Context& context, Survey& survey);

/// Throws if a driver call would hang or a ptrace call fail, unless the process is ending.
void refuse_if_unreachable(ProcessId id);

/// The manifest of a snapshot of the job as it is now, except for its streams and resources.
Manifest describe_job(const Survey& survey, SnapshotKind kind, std::string_view engine);

}  // namespace ckpt
