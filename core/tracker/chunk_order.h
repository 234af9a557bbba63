#pragma once

#include <algorithm>
#include <vector>

#include "core/tracker/protocol.h"

namespace ckpt::tracker {

/// Reorders `chunks` to take the GPUs in turn, so that all their links work at once. Each GPU's
/// chunks keep their order.
template <typename GpuOf>
void alternate_gpus(std::vector<std::uint32_t>& chunks, GpuOf gpu_of) {
  std::array<std::uint32_t, kGpusMax> seen{};
  std::vector<std::pair<std::uint32_t, std::uint32_t>> turns;
  turns.reserve(chunks.size());
  for (const std::uint32_t chunk : chunks) turns.emplace_back(seen[gpu_of(chunk)]++, chunk);
  std::ranges::sort(turns);
  std::ranges::transform(turns, chunks.begin(), [](const auto& turn) { return turn.second; });
}

/// The tracker makes one launch for each run of items on the same GPU.
inline void group_by_gpu(Request& request) {
  std::ranges::sort(std::span(request.items).first(request.count), {}, &Item::chunk);
}

}  // namespace ckpt::tracker
