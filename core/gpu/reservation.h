#pragma once

#include "core/gpu/gpu_host.h"
#include "core/os/state_directory.h"

namespace ckpt {

/// How long a command may wait for room on its GPUs.
struct GpuWait {
  /// For free memory. Unless it is 0, also for other ckpt commands to finish with the GPUs.
  Duration patience{0};
  Cancellation cancellation;
};

/// GPU memory that a command has filled for its job, and that so counts towards the job's needs.
struct FilledRoom {
  /// Must leave out any that is being freed. Null for none.
  std::function<std::vector<GpuUse>()> uses;
  /// Frees it, and all else that the command has on the GPUs, if the room is short. May be null.
  std::function<void()> give_up;
};

/// Waits until there is room for `needs`, and keeps other ckpt commands from taking it for as long
/// as the locks live. Refuses if there is none.
std::vector<HostLock> reserve_gpu_room(GpuHost& host, const std::vector<GpuUse>& needs,
                                       const GpuWait& wait, FilledRoom filled = {});

}  // namespace ckpt
