#pragma once

#include <cstddef>

namespace ckpt::agent {

/// Copies with the widest non-temporal stores that this CPU has, and is done when it returns.
/// With `evict_source`, the source's lines leave the caches once read: lines of the driver's
/// staging buffer that stay cached slow down the next DMA into it.
void stream_copy(std::byte* to, const std::byte* from, std::size_t size, bool evict_source);

}  // namespace ckpt::agent
