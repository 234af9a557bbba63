#pragma once

#include <set>

#include "core/criu/pages.h"
#include "core/os/procfs.h"

namespace ckpt {

/// Turns CRIU's mended `files` into those of a copy that has none of the job's bulk memory, and
/// that touches nothing outside its namespaces. `pids` are the frozen job's. What the copy would
/// write to, lock or create gets a name in `scratch`. Returns the files to make there, with their
/// types.
std::map<Path, mode_t> make_harmless(CriuFiles& files, const PidMap& pids, const Path& scratch);

}  // namespace ckpt
