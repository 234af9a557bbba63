#include "core/engine/gpu_engine.h"

#include <algorithm>

#include "core/engine/device/preemption_repair.h"
#include "core/engine/parking/arbiter_client.h"
#include "core/gpu/sharing.h"

// A tracker needs the driver. So until the tracked memory has gone, and from when it starts to come
// back, it is the tracker's gate and not the driver's lock that keeps the job off the GPU.
namespace ckpt {

GpuEngine::GpuEngine(GpuHost& host, Pipeline& pipeline, std::unique_ptr<GpuJob> job,
                     std::unique_ptr<ImageMover> image, std::unique_ptr<DeviceMover> device)
    : host_(host),
      pipeline_(pipeline),
      job_(std::move(job)),
      driver_(host, pipeline, *job_),
      image_(std::move(image)),
      device_(std::move(device)) {}

std::string_view GpuEngine::name() const {
  // The gates of a tracked job are open if it was paused without its trackers.
  if (device_ && (is_armed_ || !device_->paused().empty())) return "device";
  return image_->can_stream() ? "stream" : "driver";
}

void GpuEngine::arm(const CheckpointPlan& plan) {
  is_armed_ = true;
  // A tracker leaves out the chunks that a parent has, and cannot fetch them again afterwards.
  for (ChunkStore* store : {plan.store, plan.late_store}) {
    if (device_ && store != nullptr) store->check_reusable();
  }
  image_->arm(plan);
  if (device_) device_->arm(plan);
}

void GpuEngine::lock(Duration timeout) {
  if (!device_) return driver_.lock(job_->processes, timeout, heed_cancellation_);
  lock_timeout_ = timeout;
  device_->pause(
      timeout, [this](Duration patience) { return finish_gpu_work(patience); },
      [this] { unlock(); });
}

// With the gates closed, the driver's Lock is what waits for the GPU's work in every context.
bool GpuEngine::finish_gpu_work(Duration patience) {
  const Clock::time_point start = Clock::now();
  try {
    driver_.lock(job_->processes, patience, heed_cancellation_);
  } catch (const Error& error) {
    heed_cancellation_();
    if (error.outcome() != Outcome::kUndone || Clock::now() - start < patience * 9 / 10) throw;
    return false;
  }
  driver_.unlock(device_->paused(), nullptr);
  return true;
}

Checkpoint GpuEngine::checkpoint(const Tick& tick) {
  if (!device_) return image_->checkpoint(driver_, tick);
  if (const std::vector<pid_t> sharing = device_->detach(tick); !sharing.empty()) {
    // Only now can the driver tell whether they have imports that their trackers do not know.
    Blockers blockers;
    blockers.add(imported_gpu_memory(host_, sharing));
    blockers.throw_if_any();
  }
  device_->evict(tick);
  driver_.lock(device_->paused(), lock_timeout_, tick);
  Checkpoint taken = image_->checkpoint(driver_, tick);
  device_->add_streams(taken.streams);
  if (!device_->has_late_chunks()) return taken;
  taken.store_late_chunks = [this](const Tick& late_tick) {
    device_->store_late_chunks(late_tick);
    // Those that are left are of a process that has died.
    if (device_->has_late_chunks()) expect_running();
  };
  taken.finish_late_chunks = [this](const Tick& late_tick) {
    device_->finish_late_chunks(late_tick);
  };
  return taken;
}

std::vector<ExternalStream> GpuEngine::external_streams() const {
  std::vector<ExternalStream> streams = image_->external_streams();
  if (device_) std::ranges::copy(device_->external_streams(), std::back_inserter(streams));
  return streams;
}

void GpuEngine::prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                         std::size_t window_bytes) {
  if (device_) device_->read_from(chunks);
  image_->prefetch(chunks, streams, window_bytes);
}

bool GpuEngine::has_checked_all() const {
  return (!device_ || is_restored_) && image_->has_checked_all();
}

void GpuEngine::refill(const Refill& how) {
  pipeline_.monitor().begin_phase("gpu_restore", "gpu");
  std::exception_ptr death;
  note_death(death, [&] { restore(how); });
  if (death && how.on_death == Refill::OnDeath::kLeaveOthersPaused) std::rethrow_exception(death);

  pipeline_.monitor().begin_phase("unlock", "gpu");
  if (how.before_unlock) how.before_unlock();
  unlock();
  if (how.after_unlock) how.after_unlock();
  // A process that still lacks some of its state needs the movers for the next try.
  if (external_streams().empty()) disarm();
  if (death) std::rethrow_exception(death);
  expect_running();
}

void GpuEngine::restore(const Refill& how) {
  Room room;
  const DriverCycle::RestoreHooks hooks{
      [&](const auto& checkpointed) { room = reserve_room(checkpointed, how); }, how.before_driver,
      how.tick};
  if (!device_) return image_->restore(driver_, hooks);

  std::exception_ptr death;
  note_death(death, [&] { device_->expect_chunks(); });
  note_death(death, [&] { image_->restore(driver_, hooks); });
  Blockers unpreemptible({}, job_->tolerance);
  // One process's death must not keep the others paused, so the step is repeated for those.
  for (bool is_done = false; !is_done;) {
    const std::size_t before = job_->living().size();
    is_done = !note_death(death, [&] { bring_back_tracked(how, room, unpreemptible); }) ||
              job_->living().size() == before;
  }
  if (death) std::rethrow_exception(death);
  // Only now, so that the job waits with all its memory, and depends on nothing outside it.
  unpreemptible.throw_if_any();
  is_restored_ = true;
}

// For the tracked memory too, so that the driver's one-way step is not taken in vain.
GpuEngine::Room GpuEngine::reserve_room(const std::vector<CudaProcess>& checkpointed,
                                        const Refill& how) {
  std::vector<GpuUse> needs;
  for (const CudaProcess& process : job_->living()) {
    const bool is_off_gpu = std::ranges::count(checkpointed, process.id, &CudaProcess::id) > 0;
    for (const GpuUse& use : process.memory) {
      const auto [absent, held] = device_ ? device_->evicted(process, use) : EvictedBytes();
      const std::uint64_t bytes = minus_or_zero(is_off_gpu ? use.bytes : absent, held);
      if (is_off_gpu || bytes > 0) needs.push_back({use.uuid, bytes});
    }
  }
  if (needs.empty()) return Reservation();
  needs = moved(needs, job_->map);
  const FilledRoom filled = device_ ? device_->yield_to_driver(how.tick) : FilledRoom();
  return Reservation{claim_gpu_room(host_, job_->processes[0].id.pid, needs, how.wait.cancellation),
                     reserve_gpu_room(host_, needs, how.wait, filled)};
}

void GpuEngine::bring_back_tracked(const Refill& how, Room& room, Blockers& unpreemptible) {
  const std::vector<CudaProcess> gated = device_->paused();
  if (gated.empty()) return;
  if (!room) room = reserve_room({}, how);
  if (how.before_driver) how.before_driver();
  driver_.unlock(driver_.in_state(gated, GpuState::kLocked, how.tick), how.tick);
  device_->bring_back(driver_.in_state(gated, GpuState::kRunning, how.tick), how.tick,
                      unpreemptible);
}

void GpuEngine::unlock() {
  std::exception_ptr death;
  note_death(death, [&] {
    driver_.unlock(driver_.in_state(job_->living(), GpuState::kLocked, nullptr), nullptr);
    for (const CudaProcess& process : job_->living())
      repair_preemption_of_running(process, job_->tolerance);
  });
  if (device_) device_->resume();
  if (death) std::rethrow_exception(death);
}

void GpuEngine::disarm() {
  if (device_) device_->disarm();
  image_->disarm();
}

void GpuEngine::expect_running() {
  driver_.expect_state(GpuState::kRunning);
  if (const auto gated = device_ ? device_->paused() : std::vector<CudaProcess>(); !gated.empty())
    throw tracker_error(gated[0].id.pid, "still blocks the job's calls");
}

}  // namespace ckpt
