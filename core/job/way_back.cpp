#include "core/job/way_back.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <numeric>

#include "core/job/halt.h"
#include "core/job/hand_over.h"
#include "core/job/survey.h"
#include "core/pipeline/verify.h"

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
    snapshot = context.storage.open(location, Trust::kMustBeOurs);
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

}  // namespace ckpt
