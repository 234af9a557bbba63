#pragma once

#include "core/job/context.h"

// The driver's steps for one process, as NVIDIA's tool offers them, but through the tracker or the
// agent where those can be used; see Circle. There is no journal: all of the state stays in the
// process.
namespace ckpt {

enum class DriverStep { kLock, kCheckpoint, kRestore, kUnlock };
inline constexpr std::array<std::string_view, 4> kDriverStepNames = {"lock", "checkpoint",
                                                                     "restore", "unlock"};

struct StepOptions {
  pid_t pid = 0;
  Duration lock_timeout{0};
  GpuMap map;  ///< For kRestore.
};

/// Refuses a process that does not use CUDA.
GpuState driver_state_of(const Context& context, pid_t pid);

/// Refuses a step that is out of order, and a restore for which the GPUs plainly lack room. If an
/// unlock ends a `ckpt suspend` to RAM, the job no longer counts as suspended.
void take_step(const Context& context, DriverStep step, const StepOptions& options);

/// From running to checkpointed, or back.
void toggle(const Context& context, const StepOptions& options);

}  // namespace ckpt
