#include "core/engine/device/device_engine.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>

#include "core/base/affinity.h"
#include "core/base/blockers.h"
#include "core/base/scope_exit.h"
#include "core/engine/device/settling.h"
#include "core/gpu/sharing.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

using tracker::GpuStatus;

// The first tries are short, since a call under way may be waiting for one that the gate holds up.
// Later ones are long enough for a deep queue of GPU work.
constexpr Duration kFirstPatience(250);
constexpr Duration kLongestPatience = std::chrono::hours(1);
constexpr Duration kLoadPatience(500);
// A rank may be a thousand launches behind, which it must make one by one.
constexpr int kSettlePatienceFactor = 8;
constexpr std::chrono::microseconds kSettlePollInterval(100);

std::uint64_t bytes_on(const tracker::Status& status, const CudaProcess& process, const GpuUse& use,
                       std::uint64_t GpuStatus::*which) {
  std::string digits = use.uuid;
  std::erase(digits, '-');
  std::uint64_t total = 0;
  for (const GpuStatus& gpu : status.gpus) {
    const std::string uuid = fmt::format("{:02x}", fmt::join(gpu.uuid, ""));
    if (process.memory.size() == 1 || digits.ends_with(uuid)) total += gpu.*which;
  }
  return total;
}

// True if `step` threw kDied, which then waits in `death`. Any other error comes first.
bool note_death(std::exception_ptr& death, const std::function<void()>& step) {
  try {
    step();
    return false;
  } catch (const Error& error) {
    if (error.outcome() != Outcome::kDied) throw;
    death = std::current_exception();
    return true;
  }
}

unsigned sharers_of(const CudaProcess& process, const std::vector<CudaProcess>& all) {
  const auto shares = [&](const CudaProcess& other) {
    return other.id == process.id ||
           std::ranges::find_first_of(other.memory, process.memory, {}, &GpuUse::uuid,
                                      &GpuUse::uuid) != other.memory.end();
  };
  return static_cast<unsigned>(std::ranges::count_if(all, shares));
}

}  // namespace

std::vector<TrackedProcess*> DeviceEngine::tracked() const {
  std::vector<TrackedProcess*> found;
  for (const CudaProcess& process : living()) {
    if (!tracked_.contains(process.stream)) {
      std::optional<TrackerLink> link = TrackerLink::find(process);
      const auto stream = static_cast<std::uint32_t>(job_.processes.size() + process.stream);
      tracked_.emplace(process.stream,
                       link ? std::make_unique<TrackedProcess>(pipeline_, process, std::move(*link),
                                                               stream, cpus_near(process), give_up_)
                            : nullptr);
    }
    if (const auto& one = tracked_.at(process.stream)) found.push_back(one.get());
  }
  return found;
}

std::vector<CudaProcess> DeviceEngine::paused() const {
  std::vector<CudaProcess> found;
  for (const TrackedProcess* one : tracked()) {
    if (one->status().is_paused != 0) found.push_back(one->process());
  }
  return found;
}

void DeviceEngine::for_each_tracked(const Tick& tick,
                                    const std::function<void(TrackedProcess&)>& step) {
  give_up_ = false;
  std::vector<std::future<void>> steps;
  ScopeExit give_up([this] { give_up_ = true; });
  for (TrackedProcess* one : tracked()) {
    steps.push_back(std::async(std::launch::async, [one, &step] {
      keep_on(::pthread_self(), one->cpus());
      step(*one);
    }));
  }
  for (const std::future<void>& one : steps) {
    while (!is_ready(one, kPollInterval)) {
      if (tick) tick();
    }
  }
  give_up.dismiss();
  std::exception_ptr death;
  for (std::future<void>& one : steps) note_death(death, [&] { one.get(); });
  if (death) std::rethrow_exception(death);
}

// One process's death must not keep the others paused, so the step is repeated for those.
void DeviceEngine::despite_deaths(std::exception_ptr& death, const std::function<void()>& step) {
  for (bool is_done = false; !is_done;) {
    const std::size_t before = living().size();
    is_done = !note_death(death, step) || living().size() == before;
  }
}

unsigned DeviceEngine::threads_for(const TrackedProcess& process) const {
  const unsigned cores = std::min(usable_cores(process.process().id.pid), pipeline_.threads());
  return std::max(cores / static_cast<unsigned>(tracked_.size()), 1U);
}

// A tracked job that another engine has paused is that engine's.
std::string_view DeviceEngine::name() const {
  return is_armed_ || !paused().empty() ? "device" : StreamEngine::name();
}

std::optional<std::uint64_t> DeviceEngine::bytes_to_save_late(const Inventory& inventory) const {
  std::uint64_t total = 0;
  for (const TrackedProcess* one : tracked()) {
    const CudaProcess& process = one->process();
    for (const GpuUse& use : process.memory) {
      const Gpu* gpu = inventory.find(use.uuid);
      if (gpu == nullptr || !is_alone()) continue;
      total += std::min(bytes_on(one->status(), process, use, &GpuStatus::tracked_bytes),
                        room_for_shadows(gpu->free_bytes, gpu->info.total_bytes));
    }
  }
  return total;
}

void DeviceEngine::arm(const CheckpointPlan& plan) {
  is_armed_ = true;
  // A chunk that is left out for being in a parent cannot be fetched again afterwards.
  for (ChunkStore* store : {plan.store, plan.late_store}) {
    if (store != nullptr) store->check_reusable();
  }
  StreamEngine::arm(plan);
  for_each_tracked(
      [this] { pipeline_.cancellation().throw_if_requested(); },
      [&](TrackedProcess& one) { one.prepare(plan, is_alone() ? kLoadPatience : Duration(0)); });
  for (const TrackedProcess* one : tracked())
    std::ranges::find(job_.processes, one->process().id, &CudaProcess::id)->holder =
        one->process().holder;
}

bool DeviceEngine::load_kernels(Duration patience, const Tick& tick) {
  std::atomic<bool> are_loaded = true;
  for_each_tracked(tick, [&](TrackedProcess& one) {
    if (!one.load_kernels(patience)) are_loaded = false;
  });
  return are_loaded;
}

void DeviceEngine::store_ahead(const std::function<bool()>& is_enough) {
  const Tick heed_cancellation = [this] { pipeline_.cancellation().throw_if_requested(); };
  if (!std::ranges::all_of(tracked(), &TrackedProcess::has_kernels)) {
    settle(Clock::now() + kSettlePatienceFactor * kFirstPatience, heed_cancellation);
    load_kernels(kLoadPatience, heed_cancellation);
    for_each_tracked(nullptr, [](TrackedProcess& one) { one.resume(); });
  }
  for_each_tracked(heed_cancellation,
                   [&](TrackedProcess& one) { one.store_ahead(plan_, is_enough); });
}

// Nothing depends on its success: the pause that follows finds out.
void DeviceEngine::settle(Clock::time_point deadline, const Tick& tick) {
  const Clock::time_point start = Clock::now();
  const std::vector<TrackedProcess*> all = tracked();
  Settling settling(all.size(), start);
  std::mutex mutex;
  std::atomic<bool> has_failed = false;
  for_each_tracked(tick, [&](TrackedProcess& one) {
    const auto number = static_cast<std::size_t>(std::ranges::find(all, &one) - all.begin());
    ScopeExit stop_the_others([&] { has_failed = true; });
    std::unique_lock lock(mutex);
    while (!settling.is_over() && !has_failed && !give_up_ && Clock::now() < deadline) {
      const bool step = settling.begin_poll(number, Clock::now());
      lock.unlock();
      const bool is_idle = one.settle(step);
      lock.lock();
      settling.end_poll(number, is_idle, Clock::now());
      lock.unlock();
      std::this_thread::sleep_for(kSettlePollInterval);
      lock.lock();
    }
    stop_the_others.dismiss();
  });
  pipeline_.monitor().trace().span(Stage::kGpu, "bring the processes level", start);
}

// With the gates closed, the driver's Lock is what waits for the GPU's work in every context.
bool DeviceEngine::try_to_quiesce(Duration patience, const Tick& tick) {
  std::atomic<bool> are_paused = true;
  for_each_tracked(tick, [&](TrackedProcess& one) {
    if (!one.pause(patience)) are_paused = false;
  });
  if (!are_paused) return false;
  const Clock::time_point start = Clock::now();
  try {
    DriverEngine::lock(patience);
  } catch (const Error& error) {
    tick();
    if (error.outcome() != Outcome::kUndone || Clock::now() - start < patience * 9 / 10) throw;
    return false;
  }
  call_each(paused(), "unlock the job", nullptr, [&](pid_t pid) { return host_.unlock(pid); });
  return true;
}

void DeviceEngine::lock(Duration timeout) {
  lock_timeout_ = timeout;
  const Tick heed_cancellation = [this] { pipeline_.cancellation().throw_if_requested(); };
  const Clock::time_point start = Clock::now();
  const auto left = [&] {
    if (timeout == Duration(0)) return kLongestPatience;
    return timeout - std::chrono::duration_cast<Duration>(Clock::now() - start);
  };
  Duration patience = kFirstPatience;
  for (int tries = 1;; ++tries) {
    if (left() <= Duration(0)) throw lock_timeout_of(job_.processes.at(0).id.pid);
    // One process alone seldom waits for a launch that it has yet to make.
    if (!is_alone() || tries > 1)
      settle(Clock::now() + std::min(kSettlePatienceFactor * patience, left()), heed_cancellation);
    const Duration now_patience = std::clamp(left(), Duration(1), patience);
    if (load_kernels(now_patience, heed_cancellation) &&
        try_to_quiesce(now_patience, heed_cancellation))
      return;
    unlock();
    std::this_thread::sleep_for(kPollInterval);
    if (tries % 2 == 0) patience = std::min(4 * patience, kLongestPatience);
  }
}

void DeviceEngine::detach_shared_memory(const Tick& tick) {
  std::vector<pid_t> sharing;
  for (const TrackedProcess* one : tracked()) {
    if (one->status().id != 0) sharing.push_back(one->process().id.pid);
  }
  if (sharing.empty()) return;
  for_each_tracked(tick, [](TrackedProcess& one) { one.detach(); });
  // Only now can the driver tell whether they have imports that their trackers do not know.
  Blockers blockers;
  blockers.add(imported_gpu_memory(host_, sharing));
  blockers.throw_if_any();
}

std::vector<StreamInfo> DeviceEngine::checkpoint(const Tick& tick) {
  detach_shared_memory(tick);
  for_each_tracked(tick, [&](TrackedProcess& one) {
    one.evict(plan_, threads_for(one), sharers_of(one.process(), job_.processes), is_alone());
  });
  call_each(paused(), "lock the job", tick,
            [&](pid_t pid) { return host_.lock(pid, lock_timeout_); });
  std::vector<StreamInfo> streams = StreamEngine::checkpoint(tick);
  for (std::size_t i = 0; i < job_.processes.size(); ++i) {
    const int pid = streams[i].pid;
    streams.push_back({StreamKind::kDeviceMemory, fmt::format("device-{}", pid), pid});
  }
  for (const TrackedProcess* one : tracked()) streams[one->stream()].bytes = one->stream_bytes();
  return streams;
}

std::vector<ExternalStream> DeviceEngine::external_streams() const {
  std::vector<ExternalStream> streams = StreamEngine::external_streams();
  for (const TrackedProcess* one : tracked()) {
    if (!one->is_external()) continue;
    const tracker::Status status = one->status();
    streams.push_back({one->process().id.pid,
                       one->stream(),
                       status.chunk_count * kChunkBytesMax,
                       status.chunk_count,
                       {status.cycle.begin(), status.cycle.end()}});
  }
  return streams;
}

void DeviceEngine::prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                            std::size_t window_bytes) {
  chunks_ = &chunks;
  StreamEngine::prefetch(chunks, streams, window_bytes);
}

// For the tracked memory too, so that the driver's one-way step is not taken in vain.
std::vector<HostLock> DeviceEngine::reserve_room(const std::vector<CudaProcess>& checkpointed,
                                                 const GpuWait& wait) {
  std::vector<GpuUse> needs;
  for (const CudaProcess& process : living()) {
    const bool is_off_gpu = std::ranges::count(checkpointed, process.id, &CudaProcess::id) > 0;
    const TrackedProcess* one = tracked_[process.stream].get();
    for (const GpuUse& use : process.memory) {
      const std::uint64_t absent =
          one != nullptr ? bytes_on(one->status(), process, use, &GpuStatus::absent_bytes) : 0;
      const std::uint64_t held = one != nullptr && one->is_held() ? absent : 0;
      const std::uint64_t bytes = minus_or_zero(is_off_gpu ? use.bytes : absent, held);
      if (is_off_gpu || bytes > 0) needs.push_back({use.uuid, bytes});
    }
  }
  room_ = needs.empty() ? std::vector<HostLock>()
                        : reserve_gpu_room(host_, moved(needs, job_.map), wait);
  return {};
}

void DeviceEngine::bring_back_tracked(const RestoreOptions& options, Blockers& unpreemptible) {
  const std::vector<CudaProcess> gated = paused();
  if (gated.empty()) return;
  if (!room_) reserve_room({}, options.wait);
  if (options.before_driver) options.before_driver();
  call_each(in_state(gated, GpuState::kLocked, options.tick), "unlock the job", options.tick,
            [&](pid_t pid) { return host_.unlock(pid); });
  std::mutex mutex;
  const std::vector<CudaProcess> usable = in_state(gated, GpuState::kRunning, options.tick);
  for_each_tracked(options.tick, [&](TrackedProcess& one) {
    if (std::ranges::count(usable, one.process().id, &CudaProcess::id) == 0) return;
    if (const auto failure =
            one.restore_preemption(sharers_of(one.process(), job_.processes) > 1)) {
      const std::lock_guard lock(mutex);
      unpreemptible.add(*failure);
    }
    one.bring_back(chunks_, threads_for(one));
  });

  std::vector<TrackedProcess*> whole = tracked();
  if (std::ranges::all_of(whole, [](const auto* one) { return one->status().detached_loans == 0; }))
    return;
  std::erase_if(whole, [&](const TrackedProcess* one) {
    return one->status().is_paused != 0 &&
           std::ranges::count(usable, one->process().id, &CudaProcess::id) == 0;
  });
  for_each_tracked(options.tick, [&](TrackedProcess& one) {
    if (std::ranges::count(whole, &one) > 0) one.attach(whole);
  });
}

void DeviceEngine::restore(const RestoreOptions& options) {
  const ScopeExit leave_room([this] { room_.reset(); });
  std::exception_ptr death;
  note_death(death, [&] {
    for (TrackedProcess* one : tracked()) {
      if (one->is_external()) one->expect_chunks();
    }
  });
  note_death(death, [&] { StreamEngine::restore(options); });
  Blockers unpreemptible({}, job_.tolerance);
  despite_deaths(death, [&] { bring_back_tracked(options, unpreemptible); });
  if (death) std::rethrow_exception(death);
  // Only now, so that the job waits with all its memory, and depends on nothing outside it.
  unpreemptible.throw_if_any();
  has_checked_tracked_ = true;
}

bool DeviceEngine::has_checked_all() const {
  return has_checked_tracked_ && StreamEngine::has_checked_all();
}

void DeviceEngine::unlock() {
  std::exception_ptr death;
  note_death(death, [&] { StreamEngine::unlock(); });
  for_each_tracked(nullptr, [](TrackedProcess& one) { one.resume(); });
  if (death) std::rethrow_exception(death);
}

bool DeviceEngine::has_late_chunks() const {
  return std::ranges::any_of(
      tracked_, [](const auto& entry) { return entry.second && entry.second->has_late_chunks(); });
}

void DeviceEngine::save_late_chunks(const Tick& tick) {
  for_each_tracked(tick, [&](TrackedProcess& one) { one.drain_late(plan_); });
  if (has_late_chunks()) expect_state(GpuState::kRunning);
}

void DeviceEngine::disarm() {
  for (TrackedProcess* one : tracked()) one->leave();
  StreamEngine::disarm();
}

void DeviceEngine::expect_state(GpuState state) {
  StreamEngine::expect_state(state);
  if (state != GpuState::kRunning) return;
  if (const std::vector<CudaProcess> gated = paused(); !gated.empty())
    throw tracker_error(gated[0].id.pid, "still holds back the job's calls");
}

}  // namespace ckpt
