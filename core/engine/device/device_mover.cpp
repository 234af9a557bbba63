#include "core/engine/device/device_mover.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/affinity.h"
#include "core/base/blockers.h"
#include "core/base/scope_exit.h"
#include "core/engine/device/settling.h"
#include "core/engine/device/side/side_fill.h"
#include "core/engine/device/tracked_process.h"
#include "core/gpu/gpu_host.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

using tracker::GpuStatus;

// The first tries are short, since a call under way may be waiting for one that the gate blocks.
// Later ones are long enough for a deep queue of GPU work.
constexpr Duration kFirstPatience(250);
constexpr Duration kLongestPatience = std::chrono::hours(1);
constexpr Duration kLoadPatience(500);
constexpr std::chrono::microseconds kSettlePollInterval(100);

std::uint64_t bytes_on(const tracker::Status& status, const CudaProcess& process, const GpuUse& use,
                       std::uint64_t GpuStatus::*which) {
  std::uint64_t total = 0;
  for (const GpuStatus& gpu : status.gpus) {
    if (process.memory.size() == 1 || uuid_text(gpu.uuid) == use.uuid) total += gpu.*which;
  }
  return total;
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

DeviceMover::DeviceMover(Pipeline& pipeline, GpuJob& job) : pipeline_(pipeline), job_(job) {}
DeviceMover::~DeviceMover() = default;

std::vector<TrackedProcess*> DeviceMover::tracked() const {
  std::vector<TrackedProcess*> found;
  for (const CudaProcess& process : job_.living()) {
    if (!tracked_.contains(process.stream)) {
      std::optional<TrackerLink> link = TrackerLink::find(process);
      const auto stream = static_cast<std::uint32_t>(job_.processes.size() + process.stream);
      tracked_.emplace(process.stream, link ? std::make_unique<TrackedProcess>(
                                                  pipeline_, process, std::move(*link), stream,
                                                  job_.cpus_near(process), give_up_)
                                            : nullptr);
    }
    if (const auto& one = tracked_.at(process.stream)) found.push_back(one.get());
  }
  return found;
}

std::vector<CudaProcess> DeviceMover::paused() const {
  std::vector<CudaProcess> found;
  for (const TrackedProcess* one : tracked()) {
    if (one->status().is_paused != 0) found.push_back(one->process());
  }
  return found;
}

void DeviceMover::for_each_tracked(const Tick& tick,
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

bool DeviceMover::all_tracked(const std::function<bool(TrackedProcess&)>& step) {
  std::atomic<bool> is_true_of_all = true;
  for_each_tracked(heed_cancellation_, [&](TrackedProcess& one) {
    if (!step(one)) is_true_of_all = false;
  });
  return is_true_of_all;
}

unsigned DeviceMover::threads_for(const TrackedProcess& process) const {
  const unsigned cores = std::min(usable_cores(process.process().id.pid), pipeline_.threads());
  return std::max(cores / static_cast<unsigned>(tracked_.size()), 1U);
}

EvictedBytes DeviceMover::evicted(const CudaProcess& process, const GpuUse& use) const {
  for (const TrackedProcess* one : tracked()) {
    if (one->process().id != process.id) continue;
    const std::uint64_t absent = bytes_on(one->status(), process, use, &GpuStatus::absent_bytes);
    return {absent, one->is_held() ? absent : 0};
  }
  return {};
}

// Shadows cost no RAM and no context, but the job may have to wait for them, and so they are the
// first choice only if there is room for all.
LateEstimate DeviceMover::estimate_late_chunks(const Inventory& inventory) const {
  std::uint64_t movable = 0;
  std::uint64_t shadows = 0;
  bool can_visit = true;
  for (const TrackedProcess* one : tracked()) {
    const tracker::Status status = one->status();
    can_visit = can_visit && one->bears_company();
    for (const GpuUse& use : one->process().memory) {
      const Gpu* gpu = inventory.find(use.uuid);
      if (gpu == nullptr) continue;
      const std::uint64_t total = gpu->info.total_bytes;
      const std::uint64_t bytes = bytes_on(status, one->process(), use, &GpuStatus::tracked_bytes);
      movable += bytes;
      if (is_alone()) shadows += std::min(bytes, room_for_shadows(gpu->free_bytes, total));
      const unsigned sharers = sharers_of(one->process(), job_.processes);
      can_visit = can_visit && gpu->free_bytes >= room_for_side_context(total, sharers);
    }
  }
  const bool is_of_use = can_visit && shadows < movable;
  return {shadows, is_of_use ? movable / kChunkBytesMax * tracker::kSlotBytes : 0};
}

void DeviceMover::arm(const CheckpointPlan& plan) {
  plan_ = plan;
  for_each_tracked(heed_cancellation_,
                   [&](TrackedProcess& one) { one.prepare(plan, patience_while_running()); });
  for (const TrackedProcess* one : tracked())
    std::ranges::find(job_.processes, one->process().id, &CudaProcess::id)->holder =
        one->process().holder;
  if (plan.late_ram_bytes > 0) prepare_side_drains();
}

Duration DeviceMover::patience_while_running() const {
  return is_alone() ? kLoadPatience : Duration(0);
}

void DeviceMover::prepare_side_drains() {
  std::map<const TrackedProcess*, std::size_t> wanted;
  std::size_t total = 0;
  std::vector<TrackerLink> hosts;
  for (TrackedProcess* one : tracked()) {
    total += wanted[one] = one->estimate_new_chunks(plan_, patience_while_running());
    if (auto link = TrackerLink::find(one->process())) hosts.push_back(std::move(*link));
  }
  const auto visit = std::make_shared<Visit>(std::move(hosts));
  for (TrackedProcess* one : tracked()) one->host(visit);
  const std::size_t slots = std::min(total, plan_.late_ram_bytes / tracker::kSlotBytes);
  for_each_tracked(heed_cancellation_, [&](TrackedProcess& one) {
    if (wanted.at(&one) > 0)
      one.prepare_side_drain(std::max<std::size_t>(wanted.at(&one) * slots / total, 1));
  });
}

void DeviceMover::store_ahead(const std::function<bool()>& is_enough) {
  if (!std::ranges::all_of(tracked(), &TrackedProcess::has_kernels)) {
    settle(Clock::now() + Settling::kPatienceFactor * kFirstPatience);
    all_tracked([](TrackedProcess& one) { return one.load_kernels(kLoadPatience); });
    resume();
  }
  for_each_tracked(heed_cancellation_,
                   [&](TrackedProcess& one) { one.store_ahead(plan_, is_enough); });
}

std::vector<Extent> DeviceMover::list_steady_chunks(const ChunkStore& store,
                                                    Manifest& manifest) const {
  manifest.streams = image_streams_of(job_);
  add_streams(manifest.streams);
  std::vector<Extent> extents;
  // The other host may be this one.
  if (!std::ranges::all_of(tracked(), &TrackedProcess::bears_company)) return extents;
  for (const TrackedProcess* one : tracked())
    one->list_steady_chunks(store, manifest.streams.at(one->stream()), extents);
  sort_extents(extents);
  return extents;
}

// Brings the processes level, so that all are idle at once. If that has not happened by `deadline`,
// the step that follows times out and is tried again.
void DeviceMover::settle(Clock::time_point deadline) {
  const Clock::time_point start = Clock::now();
  const std::vector<TrackedProcess*> all = tracked();
  Settling settling(all.size() + (plan_.vote ? 1 : 0), start);
  std::mutex mutex;
  std::atomic<bool> must_stop = false;
  const auto follow_other_nodes = [&] {
    const ScopeExit stop_the_others([&] { must_stop = true; });
    for (std::unique_lock lock(mutex); !must_stop;) {
      const unsigned ours = settling.begin_vote(Clock::now() < deadline, Clock::now());
      lock.unlock();
      const unsigned agreed = plan_.vote(ours);
      std::this_thread::sleep_for(kSettlePollInterval);
      lock.lock();
      if (settling.end_vote(agreed, Clock::now())) return;
    }
  };
  std::future<void> votes;
  if (plan_.vote) votes = std::async(std::launch::async, follow_other_nodes);
  ScopeExit end_votes([&] { must_stop = true; });
  const auto is_over = [&] {
    return must_stop || give_up_ ||
           (!plan_.vote && (settling.is_over() || Clock::now() >= deadline));
  };
  for_each_tracked(heed_cancellation_, [&](TrackedProcess& one) {
    const auto number = static_cast<std::size_t>(std::ranges::find(all, &one) - all.begin());
    ScopeExit stop_the_others([&] { must_stop = true; });
    std::unique_lock lock(mutex);
    while (!is_over()) {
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
  if (votes.valid()) votes.get();
  pipeline_.monitor().trace().span(Stage::kGpu, "bring the processes level", start);
}

void DeviceMover::pause(Duration timeout, const std::function<bool(Duration)>& finish_gpu_work,
                        const std::function<void()>& let_run) {
  const Clock::time_point start = Clock::now();
  const auto left = [&] {
    if (timeout == Duration(0)) return kLongestPatience;
    return timeout - std::chrono::duration_cast<Duration>(Clock::now() - start);
  };
  Duration patience = kFirstPatience;
  for (unsigned tries = 1;; ++tries) {
    if (left() <= Duration(0)) throw lock_timeout_of(job_.processes.at(0).id.pid);
    if (plan_.vote || Settling::is_needed(job_.processes.size(), tries - 1))
      settle(Clock::now() + std::min(Settling::kPatienceFactor * patience, left()));
    const Duration now_patience = std::clamp(left(), Duration(1), patience);
    const bool is_paused =
        all_tracked([&](TrackedProcess& one) { return one.load_kernels(now_patience); }) &&
        all_tracked([&](TrackedProcess& one) { return one.pause(now_patience); }) &&
        finish_gpu_work(now_patience);
    // The work of a node that has not paused may be waiting for a launch of ours.
    if (plan_.vote ? plan_.vote(is_paused ? kPausedBit : 0) != 0 : is_paused) return;
    let_run();
    std::this_thread::sleep_for(kPollInterval);
    if (tries % 2 == 0) patience = std::min(4 * patience, kLongestPatience);
  }
}

std::uint64_t DeviceMover::count_blank_bytes() {
  std::atomic<std::uint64_t> bytes = 0;
  for_each_tracked(heed_cancellation_,
                   [&](TrackedProcess& one) { bytes += one.count_blank_bytes(); });
  return bytes;
}

std::vector<pid_t> DeviceMover::detach(const Tick& tick) {
  std::vector<pid_t> sharing;
  for (const TrackedProcess* one : tracked()) {
    if (one->status().id != 0) sharing.push_back(one->process().id.pid);
  }
  if (!sharing.empty()) for_each_tracked(tick, [](TrackedProcess& one) { one.detach(); });
  return sharing;
}

void DeviceMover::evict(const Tick& tick) {
  for_each_tracked(tick, [&](TrackedProcess& one) {
    one.evict(plan_, threads_for(one), sharers_of(one.process(), job_.processes), is_alone());
  });
}

void DeviceMover::add_streams(std::vector<StreamInfo>& streams) const {
  for (std::size_t i = 0; i < job_.processes.size(); ++i) {
    const int pid = streams[i].pid;
    streams.push_back({StreamKind::kDeviceMemory, fmt::format("device-{}", pid), pid});
  }
  for (const TrackedProcess* one : tracked()) {
    streams[one->stream()].bytes = one->stream_bytes();
    streams[one->stream()].gpus = one->stream_parts();
  }
}

std::vector<ExternalStream> DeviceMover::external_streams() const {
  std::vector<ExternalStream> streams;
  for (const TrackedProcess* one : tracked()) {
    if (!one->is_external()) continue;
    const tracker::Status status = one->status();
    streams.push_back({one->process().id.pid,
                       one->stream(),
                       status.chunk_count * kChunkBytesMax,
                       status.chunk_count,
                       {status.snapshot_id.begin(), status.snapshot_id.end()}});
  }
  return streams;
}

void DeviceMover::take_from(std::unique_ptr<SideFill> fill) { fill_ = std::move(fill); }

FilledRoom DeviceMover::yield_to_driver(const Tick& tick) {
  if (!fill_) return {};
  fill_->before_driver(tick);
  return {[this] { return fill_->room(); }, [this, tick] { fill_->give_up(tick); }};
}

void DeviceMover::expect_chunks() {
  for (TrackedProcess* one : tracked()) {
    if (one->is_external()) one->expect_chunks();
  }
}

void DeviceMover::bring_back(const std::vector<CudaProcess>& usable, const Tick& tick,
                             Blockers& unpreemptible) {
  const auto for_each_usable = [&](const std::function<void(TrackedProcess&)>& step) {
    for_each_tracked(tick, [&](TrackedProcess& one) {
      if (std::ranges::count(usable, one.process().id, &CudaProcess::id) > 0) step(one);
    });
  };
  std::mutex mutex;
  for_each_usable([&](TrackedProcess& one) {
    if (const auto failure =
            one.restore_preemption(sharers_of(one.process(), job_.processes) > 1)) {
      const std::lock_guard lock(mutex);
      unpreemptible.add(*failure);
    }
  });
  if (fill_) {
    // All blocks are gone before any process needs the whole of its room.
    std::map<std::uint32_t, FilledBlocks> blocks;
    for (FilledBlock& block : fill_->take_blocks(tick))
      blocks[block.stream].push_back(std::move(block));
    for_each_usable([&](TrackedProcess& one) {
      if (const auto own = blocks.find(one.stream()); own != blocks.end())
        one.take_blocks(std::move(own->second), job_.map);
    });
  }
  for_each_usable([&](TrackedProcess& one) { one.bring_back(chunks_, threads_for(one)); });
  // The job may want all of its GPUs as soon as it runs, and may not bear a second context.
  if (fill_) fill_->wait_until_gone(tick);

  std::vector<TrackedProcess*> whole = tracked();
  if (std::ranges::all_of(whole, [](const auto* one) { return one->status().detached_loans == 0; }))
    return;
  std::erase_if(whole, [&](const TrackedProcess* one) {
    return one->status().is_paused != 0 &&
           std::ranges::count(usable, one->process().id, &CudaProcess::id) == 0;
  });
  for_each_tracked(tick, [&](TrackedProcess& one) {
    if (std::ranges::count(whole, &one) > 0) one.attach(whole);
  });
}

void DeviceMover::resume() {
  for_each_tracked(nullptr, [](TrackedProcess& one) { one.resume(); });
}

bool DeviceMover::has_late_chunks() const {
  return std::ranges::any_of(
      tracked_, [](const auto& entry) { return entry.second && entry.second->has_late_chunks(); });
}

void DeviceMover::store_late_chunks(const Tick& tick) {
  for_each_tracked(tick, [&](TrackedProcess& one) { one.drain_late(plan_); });
}

void DeviceMover::finish_late_chunks(const Tick& tick) {
  for (const auto& [stream, one] : tracked_) {
    if (one) one->finish_late(tick);
  }
}

void DeviceMover::disarm() {
  for (TrackedProcess* one : tracked()) one->leave();
}

}  // namespace ckpt
