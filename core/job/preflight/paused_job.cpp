#include "core/job/preflight/paused_job.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/job/preflight/gpu_needs.h"
#include "core/job/preflight/host_checks.h"

namespace ckpt {
namespace {

// 0 for a process that does not use CUDA.
pid_t driver_thread_of(const Context& context, pid_t pid, const EngineResidue& residue) {
  // The driver would not answer while its thread waits for the external state.
  if (residue.is_external) return residue.driver_thread;
  if (!await_answer(context.gpus.state(pid), context.cancellation())) return 0;
  return await_answer(context.gpus.driver_thread(pid), context.cancellation());
}

std::vector<GpuUse> guess_needs(const Context& context, pid_t pid, bool takes_risk) {
  std::vector<GpuUse> needs = possible_gpu_needs(context, pid);
  const Inventory inventory = context.gpus.inventory();
  const auto is_short = [&](const GpuUse& need) { return !inventory.shortages({need}).empty(); };
  if (std::ranges::all_of(needs, is_short) || std::ranges::none_of(needs, is_short)) return needs;
  if (takes_risk) {
    std::erase_if(needs, is_short);
  } else {
    log::note(
        fmt::format("nobody noted which GPUs process {} had, so each must have room. If you know "
                    "that its own have, run `ckpt recover --force`",
                    pid));
  }
  return needs;
}

Journal reconstruct_journal(const Context& context, pid_t pid, bool takes_risk) {
  const Survey survey = survey_tree(pid);
  Journal journal{.state = JobState::kSuspended, .root = pid, .processes = survey.processes};
  for (const ProcessId& id : survey.processes) {
    if (!context.gpus.library_of(id.pid)) continue;
    refuse_if_unreachable(id);
    const EngineResidue residue = context.engines.residue_in(id.pid);
    const pid_t thread = driver_thread_of(context, id.pid, residue);
    if (thread == 0) continue;
    // Without an image of the agent's, another tool has been at work since any note.
    const auto noted = residue.image_bytes > 0 ? noted_gpu_needs(id) : std::nullopt;
    const std::vector<GpuUse> memory = noted ? *noted : guess_needs(context, id.pid, takes_risk);
    journal.cuda.push_back({id, thread, memory, static_cast<std::uint32_t>(journal.cuda.size())});
  }
  return journal;
}

bool try_to_lock(const Context& context, pid_t pid, std::optional<JobLock>& lock) {
  context.journals.sweep(context.drafts);
  std::vector<pid_t> pids = process_tree(pid);
  if (const std::optional<Journal> journal = context.journals.find(pid)) {
    if (journal->is_locked()) return false;
    pids = {journal->root};
    for (const ProcessId& id : journal->processes) pids.push_back(id.pid);
  }
  try {
    lock.emplace(pids);
  } catch (const Error& error) {
    if (error.id() != ErrorId::kInUse) throw;
  }
  return lock.has_value();
}

}  // namespace

JobLock lock_paused_job(const Context& context, pid_t pid) {
  require_privileges(context, false);
  // The worker or the guardian of a command that was just killed may still be rolling back.
  std::optional<JobLock> lock;
  poll_until([&] { return !JobLock::is_held(pid) && try_to_lock(context, pid, lock); },
             fmt::format("another ckpt command to finish with process {}", pid),
             context.cancellation());
  context.report.pid = pid;
  return std::move(lock.value());
}

Journal journal_of_paused_job(const Context& context, pid_t pid, bool takes_risk) {
  std::optional<Journal> journal = context.journals.find(pid);
  if (!journal) return reconstruct_journal(context, pid, takes_risk);
  context.report.pid = journal->top_process();
  return std::move(*journal);
}

}  // namespace ckpt
