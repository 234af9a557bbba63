#include "core/job/recover.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <numeric>

#include "core/base/log.h"
#include "core/job/arrival.h"
#include "core/job/halt.h"
#include "core/job/hand_over.h"
#include "core/job/survey.h"
#include "core/pipeline/verify.h"
#include "core/process/host.h"

namespace ckpt {
namespace {

constexpr const char* kUseGoodCopy =
    "Give an intact copy of the directory that the job was suspended to, with --from.";

Path path_of(const UniqueFd& fd) { return fmt::format("/proc/self/fd/{}", fd.get()); }

// Keeps what is left of an abandoned checkpoint: in memory that the job holds, which does not
// depend on the storage that may just have failed, and beyond the budget in files.
void rescue_checkpoint(const Context& context, GpuJob& gpu, const Journal& journal) {
  const std::vector<UniqueFd> memory = gpu.rescue_memory();
  if (memory.empty()) return;
  std::vector<RescueFile> files = {{path_of(memory[0]), context.memory_budget()}};
  for (const Path& location : journal.locations()) {
    if (context.storage.examine(location, true).in_memory) continue;
    files.push_back({context.storage.rescue_path(location, journal.id), kStreamBytesMax, true});
  }
  const std::unique_ptr<RecordSink> sink = context.storage.open_rescue(std::move(files));
  ChunkStore store(context.pipeline, *sink, Compression::kAlways);
  try {
    gpu.finish_checkpoint(store);
  } catch (const Error& error) {
    throw Error(Outcome::kPaused,
                fmt::format("there is no room for the rest of the GPU's state ({})", error.what()),
                "Free some memory or disk space, or name another disk with --spool.");
  }
}

StoredChunks open_checked(const Context& context, const Path& location, const std::string& cycle) {
  Snapshot snapshot;
  try {
    snapshot = context.storage.open(location, Storage::Trust::kMustBeOurs);
    if (snapshot.manifest.id != cycle) {
      throw Error(Outcome::kRefused,
                  fmt::format("{} holds the state of another cycle ({}; the job's is {})",
                              location.string(), snapshot.manifest.id, cycle),
                  kUseGoodCopy);
    }
    // The driver cannot be called off once it waits for a chunk.
    context.monitor().begin_phase("verify", "storage");
    verify_snapshot(context.pipeline, snapshot);
  } catch (const Error& error) {
    if (error.outcome() != Outcome::kDamaged && ::access(location.c_str(), F_OK) == 0) throw;
    throw Error(error.outcome(), error.what(), kUseGoodCopy);
  }
  return std::move(snapshot.chunks);
}

// The chunks of every diverted image. A missing one must never pass for zeros.
StoredChunks find_chunks(const Context& context, const GpuJob& gpu, const Journal& journal,
                         const std::optional<Path>& from, const std::string& cycle) {
  if (from || !journal.source.empty())
    return open_checked(context, from.value_or(journal.source), cycle);
  const std::vector<UniqueFd> memory = gpu.rescue_memory();
  std::vector<Path> files;
  std::transform(memory.begin(), memory.end(), std::back_inserter(files), path_of);
  StoredChunks chunks = context.storage.salvage(journal.locations(), journal.id, files);

  const std::vector<AgentStatus> agents = gpu.agent_statuses();
  for (std::size_t i = 0; i < agents.size(); ++i) {
    const auto found = extents_of_stream(chunks.extents, gpu.processes()[i].stream);
    const std::uint64_t expected = agents[i].chunk_count;
    if (!agents[i].diverted ||
        (found.size() == expected && (found.empty() || found.back().sequence + 1 == expected))) {
      continue;
    }
    throw Error(Outcome::kDamaged,
                fmt::format("only {} of the {} chunks of process {}'s GPU state were found",
                            found.size(), expected, gpu.processes()[i].id.pid),
                "Put back the files that were moved or deleted, or name a copy with --from.");
  }
  return chunks;
}

void refuse_if_unreachable(ProcessId id) {
  Blockers blockers;
  if (is_viable(id)) check_reachable(id, blockers);
  blockers.throw_if_any();
}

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

// Whether some living process still depends on chunks that are outside it.
bool holds_state_for(const GpuJob& gpu) {
  const std::vector<AgentStatus> agents = gpu.agent_statuses();
  return std::any_of(agents.begin(), agents.end(),
                     [](const AgentStatus& agent) { return agent.diverted; });
}

void revive(const Context& context, Journal& journal, const std::optional<Path>& from) {
  context.monitor().begin_phase("prepare", "ckpt");
  // With its pipes closed CRIU lets go by itself, and killing it could kill the job.
  wait_until_gone({journal.criu}, "CRIU to let go of the job");
  if (journal.step == Journal::Step::kBuilt) {
    for (const ProcessId& id : journal.processes) send_signal(id, SIGCONT);
  }
  if (journal.cuda.empty()) return;
  for (const CudaProcess& process : journal.cuda) refuse_if_unreachable(process.id);

  StoredChunks chunks;
  GpuJob gpu(context.pipeline, journal.cuda, journal.gpus);
  gpu.place_near(Inventory::take());
  rescue_checkpoint(context, gpu, journal);

  std::vector<std::uint64_t> image_bytes;
  std::optional<std::string> cycle;
  for (const AgentStatus& agent : gpu.agent_statuses()) {
    image_bytes.push_back(agent.diverted ? agent.image_bytes : 0);
    if (agent.diverted) cycle = agent.cycle;
    if (agent.image_bytes > 0) context.report.engine = "stream";
  }
  if (cycle) {
    chunks = find_chunks(context, gpu, journal, from, *cycle);
    context.monitor().expect(std::accumulate(image_bytes.begin(), image_bytes.end(), 0ULL));
    gpu.prefetch(chunks.extents, *chunks.records, image_bytes, context.read_ahead_bytes());
  }

  context.monitor().begin_phase("gpu_restore", "gpu");
  const auto commit_to_resuming = [&] {
    if (journal.step != Journal::Step::kSuspended) return;
    throw_if_interrupted();
    Journal next = journal;
    next.step = Journal::Step::kPausing;
    next.write();
    journal = next;
  };
  std::optional<Error> loss;
  try {
    gpu.restore(context.settings.wait_for_gpu, commit_to_resuming, nullptr);
  } catch (const Error& error) {
    // One process's death must not keep the others paused.
    if (error.outcome() != Outcome::kDied) throw;
    loss = error;
  }
  context.monitor().begin_phase("unlock", "gpu");
  gpu.unlock();
  if (!holds_state_for(gpu)) gpu.disarm();
  if (loss) throw Error(*loss);
  gpu.expect_state(GpuState::kRunning);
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

void bring_back(const Context& context, Journal& journal, const std::optional<Path>& from) {
  // First, since the other copy may hold the very GPU that this one needs.
  const bool called_off = !journal.peer.host.empty() && call_off_migration(context, journal);
  try {
    revive(context, journal, from);
  } catch (const Error& error) {
    const bool none_left =
        std::none_of(journal.cuda.begin(), journal.cuda.end(),
                     [](const CudaProcess& process) { return is_viable(process.id); });
    if (error.outcome() != Outcome::kDied && !none_left) throw;
    if (!holds_state_for(GpuJob(context.pipeline, journal.cuda))) journal.close(context.storage);
    throw error.as(Outcome::kDied);
  }
  journal.close(context.storage);
  if (!journal.processes.empty() && !is_viable(journal.processes[0]))
    throw death_of(journal.top_process());
  // Only now is the snapshot at the peer not the last of the job.
  if (called_off) forget_migration(context, journal.peer, journal.id);
}

Error as_paused(const Error& error, const Journal& journal) {
  if (error.outcome() == Outcome::kDied) return error;
  return {Outcome::kPaused, fmt::format("the job is intact but paused: {}", error.what()),
          fmt::format("{} Then run `ckpt recover --pid {}`.", error.remedy(), journal.root)};
}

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
