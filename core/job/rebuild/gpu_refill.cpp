#include "core/job/rebuild/gpu_refill.h"

#include <algorithm>
#include <csignal>
#include <list>

#include "core/base/log.h"
#include "core/base/scope_exit.h"
#include "core/engine/device/side/side_fill.h"
#include "core/job/journal/signals.h"
#include "core/os/host.h"
#include "core/os/tracee.h"

namespace ckpt {
namespace {

// A seized thread may own a lock, such as malloc's, that the driver's thread needs.
constexpr std::chrono::seconds kSeizedStallLimit(10);
// Once all is checked they may run, but that cannot be undone should the driver then fail.
constexpr std::chrono::seconds kCheckedStallLimit(1);

std::list<Tracee> seize_all_but_the_driver(const std::vector<ProcessId>& processes,
                                           const std::vector<CudaProcess>& cuda,
                                           Tracee::Fate fate) {
  std::list<Tracee> seized;
  for (const ProcessId& id : processes) {
    if (!is_alive(id)) continue;
    for (const pid_t thread : threads_of(id.pid)) {
      if (std::ranges::count(cuda, thread, &CudaProcess::driver_thread) == 0)
        seized.emplace_back(thread, fate);
    }
  }
  return seized;
}

// The job's own memory has yet to come, and comes first.
bool has_ram_for_contexts(const Context& context, const Snapshot& snapshot, std::size_t gpus) {
  std::uint64_t job_bytes = 0;
  for (const Extent& extent : snapshot.chunks.extents) {
    if (snapshot.manifest.streams[extent.stream].kind == StreamKind::kCriuFile && !extent.is_zero())
      job_bytes += extent.length;
  }
  const std::uint64_t bytes = gpus * kRamPerGpuFill;
  return bytes <= context.memory_budget() && job_bytes + 2 * bytes <= spare_memory(::getpid());
}

}  // namespace

void fill_gpus_early(const Context& context, GpuEngine& engine, const Snapshot& snapshot,
                     const GpuPlacement& placement, FilledBlocks earlier) {
  if (engine.device() == nullptr) return;
  log::if_fails(log::detail, [&] {
    const bool has_ram = has_ram_for_contexts(context, snapshot, totals_of(placement.needs).size());
    engine.device()->take_from(std::make_unique<SideFill>(
        context.gpus, context.pipeline,
        FillPlan{snapshot.chunks, snapshot.manifest.streams, placement.inventory, placement.gpus,
                 placement.needs, std::move(earlier), has_ram}));
  });
}

void refill_gpus(const Context& context, GpuEngine& engine, const Journal& journal,
                 const RefillOptions& options) {
  const std::vector<ProcessId>& processes = journal.processes;
  const bool stays_stopped = options.stays_stopped;
  if (engine.job().processes.empty()) {
    options.before_running();
    if (!stays_stopped) continue_job(journal);
    return;
  }
  std::list<Tracee> seized =
      seize_all_but_the_driver(processes, engine.job().processes,
                               stays_stopped ? Tracee::Fate::kDiesWithUs : Tracee::Fate::kGoesFree);
  ScopeExit kill_while_seized([&] { signal_all(processes, SIGKILL); });
  continue_job(journal);

  const auto let_run = [&] {
    options.before_running();
    seized.clear();
  };
  Monitor& monitor = context.monitor();
  WaitNotice progress("the driver");
  const auto heed_cancellation = [&] { context.cancellation().throw_if_requested(); };
  const auto release_when_due = [&] {
    heed_cancellation();
    progress.tick(monitor.gauges().plain_bytes + monitor.gauges().stored_bytes);
    const bool is_stuck =
        progress.stalled_for() > kSeizedStallLimit && monitor.gauges().storage_requests == 0;
    if (is_stuck && stays_stopped) {
      throw Error(Outcome::kUndone,
                  "the driver cannot restore the job while its threads are stopped",
                  "Migrate it again.", ErrorId::kDriverFailed);
    }
    const bool is_due = engine.has_checked_all() && progress.stalled_for() > kCheckedStallLimit;
    if (stays_stopped || seized.empty() || !(is_stuck || is_due)) return;
    if (!engine.has_checked_all()) options.check_all();
    let_run();
  };
  engine.refill({.wait = {context.tuning.wait_for_gpu, context.cancellation()},
                 .before_driver = heed_cancellation,
                 .tick = release_when_due,
                 .before_unlock = stays_stopped ? Tick() : let_run});
  if (stays_stopped) {
    stop_processes(
        processes, [&] { seized.clear(); }, context.cancellation());
  }
  kill_while_seized.dismiss();
}

}  // namespace ckpt
