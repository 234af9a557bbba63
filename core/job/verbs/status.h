#pragma once

#include "core/job/context.h"

namespace ckpt {

struct ProcessReport {
  pid_t pid = 0;
  /// A driver state ("running", "locked", "checkpointed", "failed"), or "no-cuda", "stopped", or
  /// "busy" if the driver does not answer, or "unknown", with a warning, if it cannot be asked. In
  /// place of "running", also "parked" or "waiting".
  std::string state;
  std::uint64_t gpu_bytes = 0;
  std::vector<std::string> command;
  std::uint64_t parked_bytes = 0;
  /// What parking has of the host. It keeps both after a wake, so as not to send them again.
  std::uint64_t parked_ram_bytes = 0;
  std::uint64_t spilled_bytes = 0;
  std::uint64_t wakes = 0;
  double wake_seconds = 0;
};

struct JobReport {
  /// "running", "suspended", "busy" (a command is at work), "interrupted" (run `recover`), or
  /// frozen for a migration: "leaving" or "arriving". Or "parked", or "waiting" for GPU memory.
  std::string state;
  Path location;                         ///< Of the GPU's state, if it is suspended to a directory.
  std::vector<ProcessReport> processes;  ///< The top one first.
};

/// `ckpt status`. Never waits long for the driver.
JobReport status(const Context& context, pid_t pid);
/// The same for each job on this host that uses a GPU, or that ckpt has in hand.
std::vector<JobReport> status_of_host(const Context& context);

}  // namespace ckpt
