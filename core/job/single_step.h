#pragma once

#include "core/job/context.h"

// The driver's Checkpoint and Restore of one process, as NVIDIA's tool offers them, but through the
// agent where it can be attached. There is no journal: all of the state stays in the process.
namespace ckpt {

/// The process must be locked.
void checkpoint_in_place(const Context& context, pid_t pid);
/// Leaves the process locked. Refuses if the GPUs plainly lack room for it.
void restore_in_place(const Context& context, pid_t pid, const GpuMap& map);

/// Unlocks it. If that ends a `ckpt suspend` to RAM, the job no longer counts as suspended.
void unlock_in_place(const Context& context, pid_t pid);

}  // namespace ckpt
