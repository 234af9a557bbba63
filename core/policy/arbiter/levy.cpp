#include "core/policy/arbiter/levy.h"

#include <algorithm>

#include "core/base/ranges.h"
#include "core/gpu/inventory.h"

namespace ckpt {
namespace {

using Standing = Sharer::Standing;

// A job that is loading would otherwise have its neighbour surveyed for each allocation.
constexpr std::uint64_t kLookAheadBytesMax = kGiB;

struct Need {
  std::uint64_t parked = 0;
  std::uint64_t wanted = 0;
  std::uint64_t slack = 0;
  std::uint64_t free = 0;
};

std::map<parking::Uuid, Need> needs_of(const Sharer& asker) {
  std::map<parking::Uuid, Need> needs;
  for (const auto& tenant : asker.tenants()) {
    const parking::Condition& condition = tenant->condition();
    for (const parking::GpuShare& gpu : condition.gpus) {
      if (condition.is_held != 0 || gpu.parked_bytes + gpu.wanted_bytes == 0) continue;
      Need& need = needs[gpu.uuid];
      need.parked += gpu.parked_bytes;
      need.wanted += gpu.wanted_bytes;
      need.slack = std::max(need.slack, condition.slack_bytes);
      if (const auto seen = tenant->free_bytes().find(gpu.uuid); seen != tenant->free_bytes().end())
        need.free = std::max(need.free, seen->second);
    }
  }
  return needs;
}

std::uint64_t movable_on(const parking::Uuid& gpu, const Neighbour& neighbour) {
  return neighbour.job->bytes(&parking::GpuShare::movable_bytes)[gpu];
}

}  // namespace

Levy levy_for(const Sharer& asker, std::vector<Neighbour> neighbours, Clock::time_point now) {
  std::ranges::sort(neighbours, {}, [&](const Neighbour& one) {
    // Of those at work, the ones that it outranks go before its equals.
    return std::tuple(one.standing, -one.job->idle_time(now), !one.job->waiting_since(),
                      !asker.outranks(*one.job));
  });
  Levy levy;
  std::vector<BytesByGpu> dues(neighbours.size());
  for (const auto& [gpu, need] : needs_of(asker)) {
    const auto movable_up_to = [&, &on = gpu](Standing last) {
      return sum_of(neighbours, [&](const Neighbour& one) {
        return one.standing <= last ? movable_on(on, one) : 0;
      });
    };
    std::uint64_t shortfall = minus_or_zero(need.parked + need.wanted, need.free);
    // A process that has ended its context cannot measure, and has to try.
    if (need.free == 0 && need.wanted == 0)
      shortfall = std::min(shortfall, movable_up_to(Standing::kKeeps));
    if (shortfall > movable_up_to(Standing::kYields)) levy.is_ready = false;
    if (shortfall > movable_up_to(Standing::kKeeps)) levy.hopeless_gpus.insert(gpu);
    for (std::size_t i = 0; i < neighbours.size() && asker.is_claim(); ++i) {
      if (neighbours[i].standing <= Standing::kYields && neighbours[i].job->runs_on(gpu))
        dues[i][gpu] = 0;
    }

    const std::uint64_t look_ahead =
        need.wanted > 0 ? std::min(asker.taken_bytes(now) / 4, kLookAheadBytesMax) : 0;
    std::uint64_t left = minus_or_zero(need.parked + need.wanted + need.slack, need.free);
    // What is only nice to have comes from those that are parked for the rest anyway.
    const std::uint64_t extra = kRestoreMarginBytes + look_ahead;
    for (std::size_t i = 0; i < neighbours.size() && left > 0; ++i) {
      const std::uint64_t given = std::min(left + extra, movable_on(gpu, neighbours[i]));
      if (neighbours[i].standing > Standing::kYields || given == 0) continue;
      dues[i][gpu] = given;
      left = minus_or_zero(left, given);
    }
  }
  for (std::size_t i = 0; i < neighbours.size(); ++i) {
    if (!dues[i].empty())
      levy.dues.push_back({neighbours[i].job, dues[i], neighbours[i].standing == Standing::kIdle});
  }
  return levy;
}

}  // namespace ckpt
