#pragma once

#include "io/local_storage.h"

namespace ckpt {

/// The snapshots that are subdirectories of `directory`, which need not exist yet. A name is any
/// last component of a path, so that of "/" is empty. `storage` must outlive the result.
std::shared_ptr<Repository> directory_repository(LocalStorage& storage, Path directory);

}  // namespace ckpt
