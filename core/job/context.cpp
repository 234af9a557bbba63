#include "core/job/context.h"

#include <unistd.h>

#include <algorithm>

#include "core/os/host.h"

namespace ckpt {

std::uint64_t Context::memory_budget() const {
  // The ring and the pipeline's buffers take memory only as they are first used.
  constexpr std::uint64_t kOwnBuffers = 256 * kMiB;
  return std::min(tuning.host_memory.value_or(kStreamBytesMax),
                  minus_or_zero(spare_memory(::getpid()), kOwnBuffers));
}

std::size_t Context::read_ahead_bytes() const {
  // Together with the ring and the other buffers, the default stays below 1 GiB.
  constexpr std::uint64_t kUsual = 704 * kMiB;
  const std::uint64_t room = memory_budget();
  return std::max(16 * kMiB, tuning.host_memory ? room : std::min(kUsual, room / 2));
}

}  // namespace ckpt
