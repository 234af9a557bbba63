#include "core/job/verbs/resume.h"

#include <fmt/core.h>

#include "core/base/ranges.h"
#include "core/job/journal/rollback.h"
#include "core/job/preflight/paused_job.h"
#include "core/job/verbs/park.h"

namespace ckpt {
namespace {

GpuMap plan_move(const Context& context, const Journal& journal, const GpuChoice& choice) {
  const Inventory here = context.gpus.inventory();
  const std::vector<GpuInfo> gpus = transformed(here.gpus, &Gpu::info);
  GpuMap map = plan_gpu_map(gpus, memory_of(journal.cuda), here, choice);
  Blockers blockers = context.blockers();
  blockers.add(lost_peer_access(gpus, memory_of(journal.cuda), here, map));
  blockers.throw_if_any();
  return map;
}

}  // namespace

void resume(const Context& context, const ResumeOptions& options) {
  const pid_t pid = options.pid;
  const JobLock lock = lock_paused_job(context, pid);
  if (options.gpus.empty()) {
    if (const auto parked = merely_parked(context, pid)) return wake(context, *parked);
  }
  Journal journal = journal_of_paused_job(context, pid);
  if (journal.state != JobState::kSuspended) {
    throw Error(
        {{pid, fmt::format("a ckpt command on process {} is unfinished", pid),
          fmt::format("Run `ckpt recover --pid {}`.", journal.root), ErrorId::kJobUnfinished}});
  }
  if (journal.cuda.empty()) {
    throw Error({{pid, fmt::format("process {} and its children do not use CUDA", pid),
                  "Give the PID that was suspended.", ErrorId::kWrongJob}});
  }
  if (!options.gpus.empty())
    journal.gpus = plan_move(context, journal, {options.gpus, context.tuning.visible_gpus});
  try {
    roll_back(context, journal,
              {{context.tuning.wait_for_gpu, context.cancellation()}, options.from});
  } catch (...) {
    if (journal.state == JobState::kSuspended) throw;
    throw as_paused(current_error(), journal);
  }
  wake(context, parked_among(journal.processes));
}

}  // namespace ckpt
