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
  return facts.blockers.empty() && room >= with_spool_slack(need.bytes);
}

}  // namespace

std::optional<Path> find_fast_spool(const Context& context, const SpoolNeed& need) {
  const Path spool = context.tuning.spool.value_or(kUsualSpool) / need.id;
  const DestinationFacts facts = context.places.resolve(spool).examine(false);
  const bool is_fast = context.tuning.spool || facts.in_memory;
  return is_fast && has_room(context, facts, need) ? std::optional(spool) : std::nullopt;
}

std::uint64_t write_buffer_bytes(const Context& context, const Path& spool) {
  // A fast disk writes this much while CRIU works.
  constexpr std::uint64_t kWanted = kGiB;
  const DestinationFacts facts = context.places.resolve(spool).examine(false);
  if (!facts.in_memory || !facts.blockers.empty()) return 0;
  return std::min({kWanted, context.memory_budget() / 2, facts.free_bytes / 2});
}

std::optional<Path> find_write_buffer(const Context& context, const std::string& id,
                                      std::uint64_t gpu_bytes) {
  // The pipeline's own buffers hold about this much.
  constexpr std::uint64_t kLeast = 64 * kMiB;
  Path spool = context.tuning.spool.value_or(kUsualSpool) / id;
  if (gpu_bytes < kLeast || write_buffer_bytes(context, spool) < kLeast) return std::nullopt;
  return spool;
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
