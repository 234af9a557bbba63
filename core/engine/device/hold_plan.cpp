#include "core/engine/device/hold_plan.h"

#include <algorithm>

namespace ckpt {
namespace {

// For the driver's Restore, and for page tables.
constexpr std::uint64_t kMarginBytes = 64 * kMiB;

// Bigger batches take fewer waits for the GPU, but gain little beyond this.
std::uint64_t batch_bytes(std::uint64_t free_bytes) { return std::min(free_bytes / 8, 2 * kGiB); }

}  // namespace

std::uint64_t room_for_shadows(std::uint64_t free_bytes, std::uint64_t total_bytes) {
  return minus_or_zero(free_bytes, kMarginBytes + batch_bytes(free_bytes) + total_bytes / 32);
}

std::optional<HoldPlan> plan_hold(const ChunkTable& table, std::span<const tracker::GpuStatus> gpus,
                                  bool is_shared,
                                  const std::function<bool(std::uint32_t chunk)>& is_new,
                                  std::size_t ram_chunks) {
  const auto is_sent = [&](std::uint32_t chunk) {
    return table.is_original(chunk) && is_new(chunk);
  };
  const bool fits_in_ram =
      ram_chunks > 0 &&
      std::cmp_less_equal(std::ranges::count_if(table.all(), is_sent), ram_chunks);
  std::vector<std::uint64_t> room(gpus.size());
  for (std::size_t i = 0; i < gpus.size(); ++i)
    room[i] =
        is_shared || fits_in_ram ? 0 : room_for_shadows(gpus[i].free_bytes, gpus[i].total_bytes);
  for (std::uint32_t i = 0; i < table.allocations.size(); ++i) {
    const tracker::AllocationInfo& allocation = table.allocations[i];
    const std::uint64_t rest =
        minus_or_zero(gpus[allocation.gpu].free_bytes, kMarginBytes + table.bytes_of(i));
    if (allocation.can_export == 0 || rest == 0) return std::nullopt;
    room[allocation.gpu] = std::min(room[allocation.gpu], rest);
  }

  // Without shadows, more of the free memory is left for the copying.
  const std::uint64_t batch_factor = fits_in_ram ? 4 : 1;
  HoldPlan plan;
  std::vector<bool> is_early(table.chunks.size());
  std::uint64_t in_batch = 0;
  for (std::uint32_t i = 0; i < table.allocations.size(); ++i) {
    const auto [gpu, first, count, can_export] = table.allocations[i];
    const std::uint64_t bytes = table.bytes_of(i);
    in_batch += bytes;
    if (i == 0 || gpu != table.allocations[i - 1].gpu ||
        in_batch > batch_bytes(gpus[gpu].free_bytes * batch_factor) ||
        plan.batches.back().count == tracker::kDescriptorsMax) {
      plan.batches.push_back({i, 0});
      in_batch = bytes;
    }
    ++plan.batches.back().count;

    const bool fits = bytes <= room[gpu] && ram_chunks < count;
    bool has_new = false;
    for (std::uint32_t chunk = first; chunk < first + count; ++chunk) {
      const bool is_wanted = is_sent(chunk);
      has_new = has_new || is_wanted;
      if (is_wanted && !fits && ram_chunks > 0) --ram_chunks;
      // A repeat goes to the store that has its original.
      is_early[chunk] = (is_wanted && !fits) || is_early[table.chunks[chunk].original];
      (is_early[chunk] ? plan.early_chunks : plan.late_chunks).push_back(chunk);
    }
    plan.is_shadowed.push_back(has_new && fits);
    if (has_new && fits) room[gpu] -= bytes;
  }
  return plan;
}

}  // namespace ckpt
