#pragma once

#include "core/job/placement.h"

// The commands that only look.
namespace ckpt {

struct CheckRequest {
  std::optional<pid_t> pid;
  std::optional<Path> destination;
  std::optional<Path> source;
  PlacementRequest placement;
};

/// Adds what would keep `snapshot` from being restored, once GPU memory `coming_free` is.
void check_restorable(const Context& context, const Snapshot& snapshot,
                      const PlacementRequest& request, const std::vector<GpuUse>& coming_free,
                      Blockers& blockers);

/// `ckpt check`: throws a refusal that lists every blocker, if there is any.
void check(const Context& context, const CheckRequest& request);

struct ProcessReport {
  pid_t pid = 0;
  /// A driver state ("running", "locked", "checkpointed", "failed"), or "no-cuda", "stopped", or
  /// "busy" if the driver does not answer.
  std::string state;
  std::uint64_t gpu_bytes = 0;
  std::vector<std::string> command;
};

struct JobReport {
  /// "running", "suspended", "busy" (a command is at work) or "interrupted" (run `recover`).
  std::string state;
  Path location;  ///< Of the GPU's state, if it is suspended to a directory.
  std::vector<ProcessReport> processes;
};

/// `ckpt status`. Never waits long for the driver.
JobReport status(pid_t pid);

}  // namespace ckpt
