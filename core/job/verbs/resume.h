#pragma once

#include "core/job/context.h"

namespace ckpt {

struct ResumeOptions {
  pid_t pid = 0;
  std::optional<Path> from;       ///< Where the job's directory is, if it has moved.
  std::vector<std::string> gpus;  ///< The job moves only if some are chosen.
};

/// `ckpt resume`. Until the driver is asked, a failure leaves the job suspended.
void resume(const Context& context, const ResumeOptions& options);

}  // namespace ckpt
