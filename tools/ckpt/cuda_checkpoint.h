#pragma once

#include <span>

namespace ckpt {

/// This program under the name `cuda-checkpoint`, with the flags, output and exit codes of
/// NVIDIA's.
int run_as_cuda_checkpoint(std::span<char*> words);

}  // namespace ckpt
