#pragma once

#include "core/format/manifest.h"
#include "core/os/host.h"

namespace ckpt {

/// Room for the index of `manifest`. Refuses if memory is too short to hold and parse it.
inline std::vector<std::byte> make_index_buffer(const Manifest& manifest) {
  constexpr std::uint64_t kHarmless = 4 * kMiB;
  if (manifest.index.bytes > kHarmless)
    require_memory(2 * manifest.index.bytes, "the snapshot's index");
  return std::vector<std::byte>(manifest.index.bytes);
}

}  // namespace ckpt
