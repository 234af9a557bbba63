#pragma once

#include "core/job/context.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

struct SuspendOptions {
  pid_t pid = 0;
  std::optional<Path> directory;  ///< For the GPU's state; otherwise the job's own RAM.
  bool keep_buffer = false;
};

/// `ckpt suspend`. If it throws kUndone or kRefused, the job runs as before.
void suspend(const Context& context, const SuspendOptions& options);

}  // namespace ckpt
