#pragma once

#include "core/job/context.h"

namespace ckpt {

struct SuspendRequest {
  pid_t pid = 0;
  std::optional<Path> destination;  ///< Otherwise the job's own RAM.
  bool keep_buffer = false;
};

/// `ckpt suspend`. If it throws kUndone or kRefused, the job runs as before. `resume` is in
/// recover.h.
void suspend(const Context& context, const SuspendRequest& request);

}  // namespace ckpt
