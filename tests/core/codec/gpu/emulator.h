#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "core/codec/gpu/kernel_calls.h"

// Implements core/codec/gpu/device.h on the CPU. The GPU's addresses are this process's.
namespace ckpt::gpu {

/// Global memory that a kernel may touch.
struct Region {
  std::uint64_t address;
  std::size_t bytes;
  bool writable;
};

/// Runs `kernel` on each thread of `launch`, a block at a time, with the threads as fibers. It is
/// given `shared_bytes` of shared memory that hold rubbish and end at a guard page. Warps run as
/// far ahead of each other as barriers let them, in varying order, so that a missing barrier shows.
/// Aborts at an access that is misaligned or outside the regions, and at a divergent barrier.
void emulate(Launch launch, std::span<const Region> regions, std::size_t shared_bytes,
             const std::function<void(void* shared)>& kernel);

}  // namespace ckpt::gpu
