#pragma once

#include "core/job/context.h"

namespace ckpt {

struct ProcessReport {
  pid_t pid = 0;
  /// A driver state ("running", "locked", "checkpointed", "failed"), or "no-cuda", "stopped", or
  /// "busy" if the driver does not answer.
  std::string state;
  std::uint64_t gpu_bytes = 0;
  std::vector<std::string> command;
};

struct JobReport {
  /// "running", "suspended", "busy" (a command is at work), "interrupted" (run `recover`), or
  /// frozen for a migration: "leaving" or "arriving".
  std::string state;
  Path location;  ///< Of the GPU's state, if it is suspended to a directory.
  std::vector<ProcessReport> processes;
};

/// `ckpt status`. Never waits long for the driver.
JobReport status(const Context& context, pid_t pid);

}  // namespace ckpt
