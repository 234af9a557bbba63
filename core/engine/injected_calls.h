#pragma once

#include "core/gpu/cuda_process.h"

namespace ckpt {

/// Throws if a seccomp filter could kill one of `processes` for a system call that ckpt's agent or
/// tracker makes there.
void require_injected_calls(const std::vector<CudaProcess>& processes);

}  // namespace ckpt
