#pragma once

#include "core/job/context.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

struct SuspendOptions {
  pid_t pid = 0;
  const SnapshotRef* destination = nullptr;  ///< A directory; otherwise the job's own RAM.
  bool keep_buffer = false;
  Compression compression = Compression::kAuto;
  PauseOptions pause;
};

/// `ckpt suspend`. If it throws kUndone or kRefused, the job runs as before.
void suspend(const Context& context, const SuspendOptions& options);

}  // namespace ckpt
