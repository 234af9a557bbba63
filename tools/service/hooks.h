#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "tools/service/result.h"

namespace ckpt::service {

/// The user's shell commands around one of ckpt's. Their output goes to standard error.
struct Hooks {
  std::string before;
  std::string after;

  /// Refuses if the command fails.
  void run_before(const std::string& command, std::optional<pid_t> pid) const;
  /// The command's exit status, if there is one. A failure is reported, and changes nothing else.
  std::optional<int> run_after(const std::string& command, std::optional<pid_t> pid,
                               const Result& result) const noexcept;
};

}  // namespace ckpt::service
