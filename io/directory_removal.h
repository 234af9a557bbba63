#pragma once

#include "core/base/error.h"
#include "core/base/file.h"

namespace ckpt {

/// Deletes the snapshot at `directory`, as Repository::remove does. One rename makes it vanish, and
/// is durable before any file goes. A mount point stays, empty.
void remove_snapshot_directory(const Path& directory, const std::string& wanted_id);
/// Deletes what is left of the snapshots whose removal was cut short.
void finish_removals_in(const Path& directory);

/// The refusal for a `directory` that holds no snapshot with an intact manifest.
Error nothing_to_remove(const Path& directory);

}  // namespace ckpt
