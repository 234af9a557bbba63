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

}  // namespace

void send_ahead(const Context& context, const Survey& survey, GpuEngine& engine, Route& route) {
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
  for (std::uint64_t last = UINT64_MAX;;) {
    const std::uint64_t before = sending.bytes_ahead();
    if (engine.device() != nullptr) engine.device()->store_ahead(has_spooled_enough);
    for (const pid_t pid : process_tree(survey.processes[0].pid))
      store_pages_ahead(context.pipeline, pid, sending, has_sent_enough);
    spool.drain();
    sending.drain();
    const std::uint64_t sent = sending.bytes_ahead() - before;
    log::detail(fmt::format("a round of the precopy found {} to send", format_size(sent)));
    if (sent <= kSmallRoundBytes || sent > std::exchange(last, sent) / 4 * 3) return;
  }
}

}  // namespace ckpt
