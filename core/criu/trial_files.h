#pragma once

#include "core/criu/pages.h"
#include "core/os/procfs.h"

namespace ckpt {

/// CRIU's name for the mount through which the copy of a container gets its scratch directory.
inline constexpr const char* kScratchMount = "ckpt-trial";

/// Turns CRIU's mended `files` into those of a copy that has none of the job's bulk memory, and
/// that touches nothing outside its namespaces. `pids` are the frozen job's. What the copy would
/// write to, lock or create gets a name in `scratch`, or without that in kScratchMount. Returns the
/// files to make there, with their types.
std::map<Path, mode_t> make_harmless(CriuFiles& files, const PidMap& pids,
                                     const std::optional<Path>& scratch);

/// Has the copy of the job of `root` keep the host's clock.
void leave_clock(CriuFiles& files, pid_t root);

}  // namespace ckpt
