#pragma once

#include <span>

namespace ckpt {

/// This program under the name `ckpt-runtime`, which containerd calls in the place of runc. It acts
/// on a pod's annotations, and leaves all else to runc. Returns the exit status.
int run_as_runtime(std::span<char*> words);

}  // namespace ckpt
