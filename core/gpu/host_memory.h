#pragma once

#include <sys/types.h>

#include <vector>

#include "core/base/error.h"

namespace ckpt {

/// False for most processes, which then need not be touched.
bool may_have_fatal_host_memory(pid_t pid);

/// Host memory that would cost the process its life: with any from cuMemCreate, the driver's
/// Restore fails, and with any from a memory pool, its Checkpoint never ends.
///
/// In /proc these look like the driver's own memory, so this asks the driver in the process, on
/// `driver_thread`. The process must not be locked. It finds only memory that the CPU may access,
/// and none in a process that ckpt cannot make calls in.
std::vector<Blocker> fatal_host_memory(pid_t pid, pid_t driver_thread);

}  // namespace ckpt
