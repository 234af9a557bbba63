#include "core/engine/stream_engine.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/os/host.h"

namespace ckpt {
namespace {

using agent::Command;

// Beyond this, a transfer gains little and takes cores from the job.
constexpr unsigned kCopyThreadsMax = 12;

}  // namespace

std::uint64_t CudaProcess::image_bytes_estimate() const {
  std::uint64_t total = 0;
  for (const GpuUse& use : memory) total += use.bytes;
  return total + total / 128;
}

GpuJob::GpuJob(Pipeline& pipeline, std::vector<CudaProcess> processes, GpuMap map)
    : pipeline_(pipeline), processes_(std::move(processes)), map_(std::move(map)) {}

std::vector<const CudaProcess*> GpuJob::living() const {
  std::vector<const CudaProcess*> alive;
  for (const CudaProcess& process : processes_) {
    if (is_viable(process.id)) alive.push_back(&process);
  }
  return alive;
}

std::vector<const CudaProcess*> GpuJob::armed() const {
  const std::vector<AgentStatus> statuses = agent_statuses();
  std::vector<const CudaProcess*> found;
  for (std::size_t i = 0; i < processes_.size(); ++i) {
    if (statuses[i].armed) found.push_back(&processes_[i]);
  }
  return found;
}

std::vector<AgentStatus> GpuJob::agent_statuses() const {
  std::vector<AgentStatus> statuses;
  for (const CudaProcess& process : processes_) {
    const auto link = is_viable(process.id) ? AgentLink::find(process.id.pid) : std::nullopt;
    statuses.push_back(link ? link->status() : AgentStatus());
  }
  return statuses;
}

void GpuJob::measure(const Inventory& inventory) {
  for (CudaProcess& process : processes_) process.memory = inventory.use_of(process.id.pid);
}

void GpuJob::place_near(const Inventory& inventory) {
  cpu_set_t near{};
  for (const CudaProcess& process : processes_) {
    for (const GpuUse& use : moved(process.memory, map_)) {
      const Gpu* gpu = inventory.find(use.uuid);
      const auto cpus = gpu != nullptr ? cpus_near_device(gpu->bus_id) : std::nullopt;
      if (cpus) CPU_OR(&near, &near, &*cpus);
    }
  }
  cpus_ = near;
  pipeline_.confine_to(cpus_);
}

AgentLink GpuJob::agent_of(const CudaProcess& process) const {
  return AgentLink::attach(process.id.pid, process.driver_thread);
}

void GpuJob::arm(const CudaProcess& process, agent::Request request) const {
  // Spinning on every core would stall the copy whenever anything else has to run. A ring's
  // helpers share the cores with the codec as well.
  const unsigned cores = std::min(usable_cores(process.id.pid), pipeline_.threads());
  const unsigned share =
      request.command == Command::kArmRing ? cores / ring_core_divisor_ : cores - cores / 4;
  const auto threads = std::min(kCopyThreadsMax, share / static_cast<unsigned>(processes_.size()));
  request.helpers = std::max(threads, 1U) - 1;
  request.helper_cpus = cpus_;
  agent_of(process).send(request);
}

void GpuJob::arm_for_streaming(const std::string& id) {
  agent::Request request{.command = Command::kArmRing, .capture = true};
  id.copy(request.cycle.data(), request.cycle.size());
  for (const CudaProcess& process : processes_) arm(process, request);
}

void GpuJob::arm_for_ram(bool keep_buffer) {
  for (const CudaProcess& process : processes_) {
    arm(process, {.command = Command::kArmRam, .capture = true, .keep_buffer = keep_buffer});
  }
}

void GpuJob::free_kept_memory() {
  for (const CudaProcess* process : living()) {
    if (AgentLink::find(process->id.pid)) agent_of(*process).send({Command::kFreeMemory});
  }
}

void GpuJob::disarm() {
  feeds_.clear();
  for (const CudaProcess* process : armed()) agent_of(*process).send({Command::kDisarm});
}

template <typename Result>
void GpuJob::await(const std::vector<std::shared_future<Result>>& calls, const char* what,
                   const Tick& tick) {
  WaitNotice notice(fmt::format("the driver to {} (it cannot while the job is stopped)", what));
  const Clock::time_point start = Clock::now();
  for (const auto& call : calls) {
    while (!is_ready(call, kPollInterval)) {
      if (tick) tick();
      notice.tick(pipeline_.monitor().gauges().plain_bytes);
    }
  }
  if (!calls.empty()) pipeline_.monitor().trace().span(Stage::kGpu, what, start);
  // Only now, so that no call is under way when one's failure is acted on.
  for (const auto& call : calls) call.get();
}

std::vector<const CudaProcess*> GpuJob::in_state(GpuState state, const Tick& tick) {
  const std::vector<const CudaProcess*> alive = living();
  std::vector<std::shared_future<std::optional<GpuState>>> states;
  states.reserve(alive.size());
  for (const CudaProcess* process : alive)
    states.push_back(Driver::instance().state(process->id.pid));
  await(states, "answer", tick);
  std::vector<const CudaProcess*> found;
  for (std::size_t i = 0; i < alive.size(); ++i) {
    if (states[i].get() == state) found.push_back(alive[i]);
  }
  return found;
}

void GpuJob::lock(Duration timeout) {
  std::vector<std::shared_future<void>> calls;
  for (const CudaProcess& process : processes_) {
    calls.push_back(Driver::instance().lock(process.id.pid, timeout));
  }
  await(calls, "let the job's GPU work finish", throw_if_interrupted);
}

std::list<RingDrain> GpuJob::start_draining(ChunkStore& store) const {
  std::list<RingDrain> drains;
  for (const CudaProcess* process : armed()) {
    const UniqueFd fd = agent_of(*process).ring_memory();
    if (!fd) continue;
    RingMemory memory = map_ring(fd.get());
    if (ring_in(*memory).capturing != 0)
      drains.emplace_back(std::move(memory), store, process->stream);
  }
  return drains;
}

template <typename Result>
void GpuJob::drain_until(const std::vector<std::shared_future<Result>>& calls,
                         std::list<RingDrain>& drains, const Tick& tick) {
  const Tick watch = [&] {
    for (RingDrain& drain : drains) drain.throw_if_failed();
    if (tick) tick();
  };
  await(calls, "copy from the GPU", watch);
  WaitNotice notice("storage to take the GPU's state");
  for (RingDrain& drain : drains) {
    while (!drain.is_drained()) {
      watch();
      notice.tick(pipeline_.monitor().gauges().plain_bytes);
    }
  }
}

void GpuJob::checkpoint(ChunkStore* store, const Tick& tick) {
  std::list<RingDrain> drains = store != nullptr ? start_draining(*store) : std::list<RingDrain>();
  std::vector<std::shared_future<void>> calls;
  for (const CudaProcess& process : processes_) {
    calls.push_back(Driver::instance().checkpoint(process.id.pid));
  }
  drain_until(calls, drains, tick);
}

void GpuJob::finish_checkpoint(ChunkStore& store) {
  std::list<RingDrain> drains = start_draining(store);
  // The driver answers only when the step under way is over.
  std::vector<std::shared_future<std::optional<GpuState>>> calls;
  for (const CudaProcess& process : processes_) {
    if (std::any_of(drains.begin(), drains.end(),
                    [&](const RingDrain& drain) { return drain.stream() == process.stream; })) {
      calls.push_back(Driver::instance().state(process.id.pid));
    }
  }
  drain_until(calls, drains, nullptr);
}

std::vector<UniqueFd> GpuJob::rescue_memory() const {
  std::vector<UniqueFd> files;
  for (const CudaProcess* process : armed()) {
    if (UniqueFd fd = agent_of(*process).rescue_memory()) files.push_back(std::move(fd));
  }
  return files;
}

void GpuJob::prefetch(std::span<const Extent> extents, RecordSource& source,
                      const std::vector<std::uint64_t>& image_bytes, std::size_t window_bytes) {
  for (std::size_t i = 0; i < processes_.size(); ++i) {
    if (image_bytes[i] == 0) continue;
    const std::uint32_t stream = processes_[i].stream;
    feeds_.try_emplace(stream, pipeline_, source, extents_of_stream(extents, stream),
                       image_bytes[i], window_bytes / processes_.size());
  }
}

void GpuJob::identify(const PidMap& pids) {
  for (CudaProcess& process : processes_) {
    process.id = process_status(pids.at(process.id.pid)).value_or(ProcessStatus()).id;
    process.driver_thread = thread_by_inner_id(process.id.pid, process.driver_thread);
  }
}

void GpuJob::restore(Duration wait_for_room, const Tick& before_driver, const Tick& tick) {
  // An agent that waits for bytes blocks every driver call, so they are all fed first.
  const std::vector<AgentStatus> statuses = agent_statuses();
  for (std::size_t i = 0; i < processes_.size(); ++i) {
    const CudaProcess* process = &processes_[i];
    const AgentStatus& status = statuses[i];
    if (status.image_bytes > 0 && !status.armed) {
      arm(*process, {.command = status.diverted ? Command::kArmRing : Command::kArmRam});
    }
    if (status.diverted) {
      feeds_.at(process->stream).start(map_ring(agent_of(*process).ring_memory().get()));
    }
  }
  const Tick watch = [&] {
    for (auto& [stream, feed] : feeds_) feed.throw_if_failed();
    if (tick) tick();
  };

  const std::vector<const CudaProcess*> absent = in_state(GpuState::kCheckpointed, watch);
  if (absent.empty()) return;
  std::vector<GpuUse> needs;
  for (const CudaProcess* process : absent) {
    needs.insert(needs.end(), process->memory.begin(), process->memory.end());
  }
  const std::vector<HostLock> room = reserve_gpu_room(moved(needs, map_), wait_for_room);
  watch();
  if (before_driver) before_driver();
  std::vector<std::shared_future<void>> calls;
  calls.reserve(absent.size());
  for (const CudaProcess* process : absent) {
    calls.push_back(Driver::instance().restore(process->id.pid, map_));
  }
  await(calls, "copy to the GPU", watch);
}

bool GpuJob::has_checked_all() const {
  return std::all_of(feeds_.begin(), feeds_.end(),
                     [](const auto& entry) { return entry.second.has_offered_all(); });
}

void GpuJob::unlock() {
  std::vector<std::shared_future<void>> calls;
  for (const CudaProcess* process : in_state(GpuState::kLocked, nullptr)) {
    calls.push_back(Driver::instance().unlock(process->id.pid));
  }
  await(calls, "unlock the job", nullptr);
}

void GpuJob::expect_state(GpuState state) {
  const std::vector<const CudaProcess*> found = in_state(state, nullptr);
  for (const CudaProcess& process : processes_) {
    if (std::find(found.begin(), found.end(), &process) != found.end()) continue;
    if (!is_viable(process.id)) throw death_of(process.id.pid);
    throw Error(Outcome::kDied,
                fmt::format("the driver has lost the GPU state of process {}", process.id.pid),
                "Look for the driver's reason in dmesg, and restore the job from a snapshot.");
  }
}

}  // namespace ckpt
