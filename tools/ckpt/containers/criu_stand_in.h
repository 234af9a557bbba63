#pragma once

#include <span>

namespace ckpt {

/// Names a snapshot for the next restore to take in the place of the runtime's images.
inline constexpr const char* kRestoreFromVariable = "CKPT_RESTORE_FROM";

/// This program under the name `criu`, as container runtimes call that. It saves and restores whole
/// containers itself, and becomes the real CRIU for all else. Returns the exit status.
int run_as_criu(std::span<char*> words);

}  // namespace ckpt
