#include "core/job/capture/spool.h"

#include <fmt/core.h>

#include <algorithm>

namespace ckpt {
namespace {

constexpr const char* kUsualSpool = "/dev/shm";

bool has_room(const Context& context, const DestinationFacts& facts, const SpoolNeed& need) {
  const std::uint64_t room =
      facts.in_memory
          ? std::min(facts.free_bytes, minus_or_zero(context.memory_budget(), need.other_ram_bytes))
          : facts.free_bytes;
  return facts.blockers.empty() && room >= need.bytes + need.bytes / 16;
}

}  // namespace

std::optional<Path> find_fast_spool(const Context& context, const SpoolNeed& need) {
  const Path spool = context.tuning.spool.value_or(kUsualSpool) / need.id;
  const DestinationFacts facts = context.places.resolve(spool).examine(false);
  const bool is_fast = context.tuning.spool || facts.in_memory;
  return is_fast && has_room(context, facts, need) ? std::optional(spool) : std::nullopt;
}

Path require_spool(const Context& context, const SpoolNeed& need) {
  if (const std::optional<Path> spool = find_fast_spool(context, need)) return *spool;
  Path spool = Path(kUsualDiskSpool) / need.id;
  if (!context.tuning.spool &&
      has_room(context, context.places.resolve(spool).examine(false), need))
    return spool;
  throw Error(
      Outcome::kRefused,
      fmt::format("there is no room in {} for a spool of {}, which keeps the job safe until "
                  "it has arrived",
                  context.tuning.spool ? context.tuning.spool->string()
                                       : fmt::format("{} or {}", kUsualSpool, kUsualDiskSpool),
                  format_size(need.bytes)),
      "Name another directory with --spool, or raise --host-mem.", ErrorId::kNoSpace);
}

}  // namespace ckpt
