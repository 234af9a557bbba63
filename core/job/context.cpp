#include "core/job/context.h"

#include <unistd.h>

#include <algorithm>

#include "core/process/host.h"

namespace ckpt {

std::uint64_t Context::memory_budget() const {
  return std::min(settings.host_memory.value_or(kStreamBytesMax), spare_memory(::getpid()));
}

std::size_t Context::read_ahead_bytes() const {
  // Together with the ring and the other buffers, the default stays below 1 GiB.
  constexpr std::uint64_t kUsual = 640 * kMiB;
  constexpr std::uint64_t kOtherBuffers = 320 * kMiB;
  const std::uint64_t room = minus_or_zero(memory_budget(), kOtherBuffers);
  return std::max(16 * kMiB, settings.host_memory ? room : std::min(kUsual, room / 2));
}

}  // namespace ckpt
