#include "core/job/recover.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/job/arrival.h"
#include "core/job/halt.h"
#include "core/job/hand_over.h"
#include "core/job/survey.h"
#include "core/job/way_back.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

// A journal for a job that has none: another tool paused it, or the journal was lost.
Journal improvise_journal(pid_t pid) {
  const Survey survey = survey_tree(pid);
  Journal journal{.step = Journal::Step::kSuspended, .root = pid, .processes = survey.processes};
  for (const ProcessId& id : survey.processes) {
    if (!cuda_library_of(id.pid)) continue;
    refuse_if_unreachable(id);
    const std::optional<AgentLink> link = AgentLink::find(id.pid);
    const AgentStatus agent = link ? link->status() : AgentStatus();
    // The driver would not answer while its thread waits in the agent.
    if (!agent.diverted && !await_answer(Driver::instance().state(id.pid))) continue;
    const pid_t thread = agent.diverted ? agent.driver_thread
                                        : await_answer(Driver::instance().driver_thread(id.pid));
    if (thread == 0) continue;
    // Nobody noted what it held, or where, but an image is never smaller than that.
    const Inventory inventory = Inventory::take();
    std::vector<GpuUse> memory;
    for (const Gpu& gpu : inventory.gpus) {
      const std::uint64_t bound =
          agent.image_bytes > 0 ? agent.image_bytes : resident_memory(id.pid);
      memory.push_back({gpu.info.uuid, std::min(bound, gpu.info.total_bytes / 100 * 98)});
    }
    journal.cuda.push_back({id, thread, memory, static_cast<std::uint32_t>(journal.cuda.size())});
  }
  return journal;
}

// Locks the job that `pid` is part of, and returns its journal as it is under that lock.
std::pair<JobLock, Journal> take_in_hand(const Context& context, pid_t pid) {
  require_privileges(false);
  // The worker of a command that was just killed may still be rolling back.
  WaitNotice notice(fmt::format("another ckpt command to finish with process {}", pid));
  while (JobLock::is_held(pid)) {
    throw_if_interrupted();
    notice.tick();
    std::this_thread::sleep_for(kPollInterval);
  }
  sweep_journals(context.storage);

  std::vector<pid_t> pids = process_tree(pid);
  if (const std::optional<Journal> journal = Journal::find(pid)) {
    pids = {journal->root};
    for (const ProcessId& id : journal->processes) pids.push_back(id.pid);
  }
  JobLock lock(pids);
  std::optional<Journal> journal = Journal::find(pid);
  context.report.pid = journal ? journal->top_process() : pid;
  return {std::move(lock), journal ? std::move(*journal) : improvise_journal(pid)};
}

GpuMap plan_move(const Journal& journal, const GpuChoice& choice) {
  const Inventory here = Inventory::take();
  std::vector<GpuInfo> gpus;
  for (const Gpu& gpu : here.gpus) gpus.push_back(gpu.info);
  std::vector<GpuUse> needs;
  for (const CudaProcess& process : journal.cuda) {
    needs.insert(needs.end(), process.memory.begin(), process.memory.end());
  }
  return plan_gpu_map(gpus, needs, here, choice);
}

void start_arrived_job(const Context& context, const Journal& journal, bool force) {
  if (!force) {
    throw Error(
        Outcome::kUnknown, "the job has migrated here, and awaits the word of its source",
        "Run `ckpt recover` there. If you know that it does not run there, add --force here.");
  }
  if (decide_arrival(context.storage, journal.arrival, true).state != Decision::State::kRunning) {
    throw death_of(journal.top_process());
  }
}

}  // namespace

void recover(const Context& context, pid_t pid, const std::optional<Path>& from, bool force) {
  auto [lock, journal] = take_in_hand(context, pid);
  if (journal.step == Journal::Step::kArrived) return start_arrived_job(context, journal, force);
  if (journal.step == Journal::Step::kCommitted) {
    if (force) return take_back(context, journal);
    conclude_migration(context, journal, *context.reach_peer(journal.peer));
    return;
  }
  // A job that was about to be ended, but is still whole, runs on like any other.
  const bool whole = std::all_of(journal.processes.begin(), journal.processes.end(), is_viable);
  if (journal.step == Journal::Step::kBuilding ||
      (journal.step == Journal::Step::kEnding && !whole)) {
    end_job(context.storage, journal);
    const Path snapshot = !journal.remote.empty()        ? Path(journal.remote)
                          : !journal.destination.empty() ? journal.destination
                                                         : journal.source;
    throw Error(Outcome::kDied,
                fmt::format("the job is not running: it is in the snapshot {}", snapshot.string()),
                fmt::format("Run `ckpt restore --from '{}'`.", snapshot.string()));
  }
  try {
    if (context.settings.spool && !journal.locations().empty()) {
      const Path refuge = *context.settings.spool / journal.id;
      std::erase(journal.refuges, refuge);
      if (refuge != journal.spool) journal.refuges.push_back(refuge);
      journal.write();
    }
    bring_back(context, journal, from);
  } catch (...) {
    throw as_paused(current_error(), journal);
  }
}

void resume(const Context& context, pid_t pid, const std::optional<Path>& from) {
  auto [lock, journal] = take_in_hand(context, pid);
  if (journal.step != Journal::Step::kSuspended) {
    throw Error({{pid, fmt::format("a ckpt command on process {} is unfinished", pid),
                  fmt::format("Run `ckpt recover --pid {}`.", journal.root)}});
  }
  if (journal.cuda.empty()) {
    throw Error({{pid, fmt::format("process {} and its children do not use CUDA", pid),
                  "Give the PID that was suspended."}});
  }
  if (!context.settings.gpus.chosen.empty())
    journal.gpus = plan_move(journal, context.settings.gpus);
  try {
    bring_back(context, journal, from);
  } catch (...) {
    if (journal.step == Journal::Step::kSuspended) throw;
    throw as_paused(current_error(), journal);
  }
}

}  // namespace ckpt
