#include "core/job/capture/staging.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/migration/precopy.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

void plan_late_parts(const Context& context, const Survey& survey, const GpuEngine& engine,
                     const Staging::Way& way, Staging& staging) {
  const std::uint64_t cap = context.tuning.host_memory.value_or(kStreamBytesMax);
  const std::uint64_t snapshot = way.is_in_memory ? survey.total_bytes() : 0;
  staging.host = LatePlan::make(survey.pids(), {.bytes_max = cap, .set_aside = snapshot});
  if (engine.device() == nullptr) return;
  // Pinned RAM cannot be given back in a hurry, so a quarter stays for the job to grow into.
  const std::uint64_t spare =
      minus_or_zero(spare_memory(::getpid()), staging.host.claimed + snapshot) / 4 * 3;
  staging.tracked = engine.device()->estimate_late_chunks(
      survey.inventory,
      std::min({context.memory_budget(), spare, minus_or_zero(cap, staging.host.bytes)}));
  staging.host.limits.bytes_max -= staging.tracked.ram_bytes;
}

// A peer or a pipe always needs one. A disk gets one if that ends the pause sooner.
Path choose_spool(const Context& context, const SpoolNeed& need, const Staging::Way& way) {
  if (!way.is_directory) return require_spool(context, need);
  if (way.is_in_memory) return {};
  if (way.is_leaving) return find_write_buffer(context, way.id, need.bytes).value_or(Path());
  if (const std::optional<Path> spool = find_fast_spool(context, need)) return *spool;
  log::note(
      fmt::format("the job stays paused while it is written: a spool of {} does not fit in "
                  "--spool within --host-mem",
                  format_size(need.bytes)));
  return {};
}

}  // namespace

Staging Staging::plan(const Context& context, const Survey& survey, const GpuEngine& engine,
                      const Way& way) {
  Staging staging;
  const std::uint64_t gpu_bytes = survey.gpu_bytes();
  const std::uint64_t in_job = engine.image().can_stream() ? 0 : gpu_bytes;
  SpoolNeed need{way.id, gpu_bytes - in_job, in_job};
  if (!way.is_leaving) {
    plan_late_parts(context, survey, engine, way, staging);
    need.bytes = minus_or_zero(survey.total_bytes(), staging.tracked.bytes + staging.host.bytes);
    need.other_ram_bytes += staging.tracked.ram_bytes + staging.host.bytes;
  } else if (way.with_precopy && engine.device() != nullptr) {
    need.bytes += precopy_bytes_max(gpu_bytes);
  }
  staging.spool = choose_spool(context, need, way);
  return staging;
}

}  // namespace ckpt
