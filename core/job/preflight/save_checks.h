#pragma once

#include "core/job/preflight/survey.h"

// The part of the preflight that a save and a migration share.
namespace ckpt {

/// Completes `survey`, and adds what keeps the job from being paused and dumped.
void check_job(const Context& context, Survey& survey, Blockers& blockers);

/// Whether the process was forked from a CUDA process, and so can do without the GPU's devices.
bool holds_useless_devices(const Survey& survey, ProcessId id);

}  // namespace ckpt
