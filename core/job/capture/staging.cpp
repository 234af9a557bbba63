#include "core/job/capture/staging.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/migration/precopy.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

// Less than this would not keep storage busy.
constexpr std::uint64_t kPinnedBytesMin = 16 * kMiB;

// Returns what is left for a spool. That includes what pinned RAM is to take, in case it cannot.
SpoolNeed plan_late_parts(const Context& context, const Survey& survey, const GpuEngine& engine,
                          const Staging::Way& way, Staging& staging) {
  const std::uint64_t cap = context.tuning.host_memory.value_or(kStreamBytesMax);
  const std::uint64_t snapshot = way.is_in_memory ? survey.total_bytes() : 0;
  const LatePlan& host = staging.host =
      LatePlan::make(survey.pids(), {.bytes_max = cap, .set_aside = snapshot});
  const LateEstimate tracked = engine.device() != nullptr
                                   ? engine.device()->estimate_late_chunks(survey.inventory)
                                   : LateEstimate();
  const std::uint64_t spooled =
      minus_or_zero(survey.total_bytes(), tracked.shadow_bytes + host.bytes);
  const std::uint64_t in_either = minus_or_zero(tracked.side_bytes, tracked.shadow_bytes);

  // Pinned RAM cannot be given back in a hurry, so a quarter stays for the job to grow into.
  std::uint64_t room =
      std::min(minus_or_zero(context.memory_budget(), host.bytes),
               minus_or_zero(spare_memory(::getpid()), host.claimed + snapshot) / 4 * 3);
  const std::uint64_t spool_only = minus_or_zero(with_spool_slack(spooled), in_either);
  if (!way.is_directory && spool_only <= room) room -= spool_only;
  if (room >= kPinnedBytesMin) staging.pinned_bytes = std::min(room, tracked.side_bytes);
  staging.host.limits.bytes_max -= staging.pinned_bytes;
  return {way.id, spooled, host.bytes + minus_or_zero(staging.pinned_bytes, in_either)};
}

// A peer or a pipe always needs one. A disk gets one if that ends the pause sooner.
Path choose_spool(const Context& context, const SpoolNeed& need, const Staging::Way& way) {
  if (!way.is_directory) return require_spool(context, need);
  if (way.is_in_memory) return {};
  if (way.is_leaving) return find_write_buffer(context, way.id, need.bytes).value_or(Path());
  return find_fast_spool(context, need).value_or(Path());
}

}  // namespace

Staging Staging::plan(const Context& context, const Survey& survey, const GpuEngine& engine,
                      const Way& way) {
  Staging staging;
  const std::uint64_t gpu_bytes = survey.gpu_bytes();
  const std::uint64_t in_job = engine.image().can_stream() ? 0 : gpu_bytes;
  const bool is_sent_ahead = way.with_precopy && engine.device() != nullptr;
  const std::uint64_t ahead = is_sent_ahead ? precopy_bytes_max(gpu_bytes) : 0;
  SpoolNeed need = way.is_leaving ? SpoolNeed{way.id, gpu_bytes - in_job + ahead}
                                  : plan_late_parts(context, survey, engine, way, staging);
  need.other_ram_bytes += in_job;
  staging.spool = choose_spool(context, need, way);
  const bool is_mostly_pinned = 2 * staging.pinned_bytes > need.bytes;
  if (staging.spool.empty() && !way.is_leaving && !way.is_in_memory && !is_mostly_pinned) {
    log::note(
        fmt::format("the job stays paused while it is written: a spool of {} does not fit in "
                    "--spool within --host-mem",
                    format_size(need.bytes)));
  }
  return staging;
}

}  // namespace ckpt
