#include "core/job/migration/precopy.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/criu/live_pages.h"

namespace ckpt {
namespace {

// Less than this costs the pause nothing that another round would save.
constexpr std::uint64_t kSmallRoundBytes = 2 * kMiB;
// A job may grow meanwhile.
constexpr std::uint64_t kSlackBytes = 16 * kMiB;

// The migration does not depend on it. Returns whether the target has filled anything.
bool fill_target(const Context& context, const Survey& survey, const DeviceMover& device,
                 const ChunkStore& sent, MigrationTarget& target, const Arrival& arrival) {
  Manifest job = describe_job(survey, SnapshotKind::kJob, "");
  const std::vector<Extent> extents = device.list_steady_chunks(sent, job);
  if (extents.empty()) return false;
  const Traced step(context.monitor().trace(), Stage::kGpu, "fill the target's GPUs");
  bool has_filled = false;
  log::if_fails(log::detail, [&] { has_filled = target.fill(arrival, job, extents); });
  context.cancellation().throw_if_requested();
  return has_filled;
}

}  // namespace

void send_ahead(const Context& context, const Survey& survey, GpuEngine& engine, Route& route,
                MigrationTarget& target, const Arrival& arrival) {
  ChunkStore& spool = route.gpu_store();
  ChunkStore& sending = route.host_store();
  const auto has_sent_enough = [&, most = precopy_bytes_max(survey.total_bytes()) + kSlackBytes] {
    return sending.bytes_ahead() >= most;
  };
  const auto has_spooled_enough = [&, most = precopy_bytes_max(survey.gpu_bytes())] {
    return spool.bytes_ahead() >= most || has_sent_enough();
  };
  context.monitor().begin_phase("precopy", "storage");
  context.monitor().expect(route.traffic(survey.gpu_bytes(), survey.total_bytes()));
  const auto go_round = [&] {
    const std::uint64_t before = sending.bytes_ahead();
    if (engine.device() != nullptr) engine.device()->store_ahead(has_spooled_enough);
    for (const pid_t pid : process_tree(survey.processes[0].pid))
      store_pages_ahead(context.pipeline, pid, sending, has_sent_enough);
    spool.drain();
    sending.drain();
    const std::uint64_t sent = sending.bytes_ahead() - before;
    log::detail(fmt::format("a round of the precopy found {} to send", format_size(sent)));
    return sent;
  };
  for (std::uint64_t last = UINT64_MAX;;) {
    const std::uint64_t sent = go_round();
    if (sent <= kSmallRoundBytes || sent > std::exchange(last, sent) / 4 * 3) break;
  }
  // The job has gone on changing while the target filled.
  if (engine.device() != nullptr &&
      fill_target(context, survey, *engine.device(), sending, target, arrival)) {
    go_round();
  }
}

}  // namespace ckpt
