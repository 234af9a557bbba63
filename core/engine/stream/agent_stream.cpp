#include "core/engine/stream/agent_stream.h"

#include <fcntl.h>

#include <algorithm>
#include <list>

#include "core/os/host.h"

namespace ckpt {
namespace {

// Beyond this, a transfer gains little and takes cores from the job.
constexpr unsigned kCopyThreadsMax = 12;

// How much of its ring the process's image will pass through. A short copy takes a whole slot.
off_t ring_bytes_for(const CudaProcess& process) {
  const std::uint64_t image = process.image_bytes_estimate();
  const std::uint64_t bytes = image > 0 ? image + 8 * kChunkBytesMax : agent::Ring::kBytes;
  return static_cast<off_t>(std::min<std::uint64_t>(bytes, agent::Ring::kBytes));
}

}  // namespace

AgentStatus AgentStream::agent_status_of(const CudaProcess& process) const {
  if (!is_viable(process.id)) return {};
  if (!agents_.contains(process.id.pid)) {
    const std::optional<AgentLink> found = AgentLink::find(process.id.pid);
    if (!found) return {};
    agents_.emplace(process.id.pid, *found);
  }
  return agents_.at(process.id.pid).status();
}

const AgentLink& AgentStream::agent_of(const CudaProcess& process) const {
  const pid_t pid = process.id.pid;
  if (!agents_.contains(pid) || !agents_.at(pid).is_attached())
    agents_.insert_or_assign(pid, AgentLink::attach(pid, process.driver_thread));
  return agents_.at(pid);
}

std::vector<CudaProcess> AgentStream::armed() const {
  std::vector<CudaProcess> found = job_.processes;
  std::erase_if(found,
                [this](const CudaProcess& process) { return !agent_status_of(process).armed; });
  return found;
}

// Spinning on every core would stall the copy whenever anything else has to run.
unsigned AgentStream::copy_threads(const CudaProcess& process, bool shares_with_codec) const {
  const unsigned cores = std::min(usable_cores(process.id.pid), pipeline_.threads());
  const unsigned share =
      !shares_with_codec ? cores - cores / 4 : cores / (plan_.spare_cores ? 8 : 2);
  return std::clamp(share / static_cast<unsigned>(job_.processes.size()), 1U, kCopyThreadsMax);
}

void AgentStream::arm_agent(const CudaProcess& process, agent::Request request) const {
  request.helpers = copy_threads(process, request.command == agent::Command::kArmRing) - 1;
  request.helper_cpus = job_.cpus_near(process);
  agent_of(process).send(request);
  if (request.command != agent::Command::kArmRing || !request.capture) return;
  // A page counts against the memory limit of whoever asks for it first. In a restore, that is
  // ckpt.
  if (::fallocate(agent_of(process).ring_memory().get(), 0, 0, ring_bytes_for(process)) != 0)
    throw os_error("make memory to share with the job", errno);
}

void AgentStream::arm(const CheckpointPlan& plan) {
  plan_ = plan;
  agent::Request request{agent::Command::kArmRam, true, plan.keep_buffer};
  if (plan.store != nullptr) {
    free_kept_memory(job_.processes);
    request.command = agent::Command::kArmRing;
    plan.snapshot_id.copy(request.snapshot_id.data(), request.snapshot_id.size());
  }
  for (const CudaProcess& process : job_.processes) arm_agent(process, request);
}

void AgentStream::free_kept_memory(const std::vector<CudaProcess>& processes) {
  for (const CudaProcess& process : processes) {
    if (is_viable(process.id) && AgentLink::find(process.id.pid))
      AgentLink::attach(process.id.pid, process.driver_thread).send({agent::Command::kFreeMemory});
  }
}

void AgentStream::disarm() {
  feeds_.clear();
  for (const CudaProcess& process : armed()) agent_of(process).send({agent::Command::kDisarm});
}

// Runs `step` for the processes whose rings are capturing, empties those rings into `store`, and
// returns them.
std::vector<RingMemory> AgentStream::drain_during(
    ChunkStore* store, const Tick& tick,
    const std::function<void(const std::vector<CudaProcess>&, const Tick&)>& step) {
  std::vector<RingMemory> rings;
  std::list<RingDrain> drains;
  std::vector<CudaProcess> capturing;
  for (const CudaProcess& process : store != nullptr ? armed() : std::vector<CudaProcess>()) {
    const UniqueFd fd = agent_of(process).ring_memory();
    if (!fd) continue;
    RingMemory memory = map_ring(fd.get());
    if (ring_in(*memory).capturing == 0) continue;
    drains.emplace_back(rings.emplace_back(std::move(memory)), *store, process.stream);
    capturing.push_back(process);
  }
  const Tick watch = [&] {
    for (RingDrain& drain : drains) drain.throw_if_failed();
    if (tick) tick();
  };
  step(capturing, watch);
  WaitNotice notice("storage to take the GPU's state");
  for (RingDrain& drain : drains) {
    while (!drain.is_drained()) {
      watch();
      notice.tick(pipeline_.monitor().gauges().plain_bytes);
    }
  }
  return rings;
}

Checkpoint AgentStream::checkpoint(DriverCycle& driver, const Tick& tick) {
  std::vector<StreamInfo> streams;
  auto rings = drain_during(plan_.store, tick, [&](const auto& /*capturing*/, const Tick& watch) {
    streams = driver.checkpoint(watch);
  });
  for (const ExternalStream& image : external_streams())
    streams.at(image.stream).bytes = image.bytes;
  // CRIU must find no thread, descriptor or shared mapping of the agent's.
  disarm();
  // Whoever lets go last frees their pages, which the job need not wait for.
  run_detached([last = std::move(rings)]() mutable { last.clear(); });
  return {std::move(streams)};
}

void AgentStream::finish_checkpoint(DriverCycle& driver, ChunkStore& store) {
  drain_during(&store, nullptr, [&](const std::vector<CudaProcess>& capturing, const Tick& watch) {
    driver.in_state(capturing, GpuState::kCheckpointed, watch);
  });
}

std::vector<UniqueFd> AgentStream::rescue_memory() const {
  std::vector<UniqueFd> files;
  for (const CudaProcess& process : armed()) {
    if (UniqueFd fd = agent_of(process).rescue_memory()) files.push_back(std::move(fd));
  }
  return files;
}

std::vector<ExternalStream> AgentStream::external_streams() const {
  std::vector<ExternalStream> streams;
  for (const CudaProcess& process : job_.processes) {
    const AgentStatus agent = agent_status_of(process);
    if (!agent.diverted) continue;
    streams.push_back(
        {process.id.pid, process.stream, agent.image_bytes, agent.chunk_count, agent.snapshot_id});
  }
  return streams;
}

void AgentStream::prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                           std::size_t window_bytes) {
  for (const CudaProcess& process : job_.processes) {
    const std::uint32_t stream = process.stream;
    if (stream >= streams.size() || streams[stream].bytes == 0) continue;
    feeds_.try_emplace(stream, pipeline_, *chunks.records,
                       extents_of_stream(chunks.extents, stream), streams[stream].bytes,
                       window_bytes / job_.processes.size());
  }
}

void AgentStream::restore(DriverCycle& driver, const DriverCycle::RestoreHooks& hooks) {
  // An agent that waits for bytes blocks every driver call, so they are all fed first.
  for (const CudaProcess& process : job_.processes) {
    const AgentStatus status = agent_status_of(process);
    if (status.image_bytes > 0 && !status.armed) {
      arm_agent(process,
                {.command = status.diverted ? agent::Command::kArmRing : agent::Command::kArmRam});
    }
    if (status.diverted) {
      feeds_.at(process.stream).start(map_ring(agent_of(process).ring_memory().get()));
    }
  }
  driver.restore({hooks.reserve_room, hooks.before_driver, [&] {
                    for (auto& [stream, feed] : feeds_) feed.throw_if_failed();
                    if (hooks.tick) hooks.tick();
                  }});
}

bool AgentStream::has_checked_all() const {
  return std::all_of(feeds_.begin(), feeds_.end(),
                     [](const auto& entry) { return entry.second.has_offered_all(); });
}

}  // namespace ckpt
