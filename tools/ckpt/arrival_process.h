#pragma once

#include "core/job/migration/target.h"
#include "tools/ckpt/command.h"

namespace ckpt {

/// Restores each arriving job by a `ckpt restore` of its own, which gets the server's `arguments`
/// for threads, memory, I/O, CRIU and GPUs. They must outlive it.
MigrationHost::Restore restore_in_subprocess(const Arguments& arguments);

}  // namespace ckpt
