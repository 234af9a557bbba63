#include "core/job/capture/gpu_pause.h"

#include <algorithm>

#include "core/gpu/hidden_use.h"
#include "core/gpu/sharing.h"
#include "core/job/preflight/gpu_needs.h"
#include "core/job/preflight/host_checks.h"

namespace ckpt {

void GpuPause::arm(const CheckpointPlan& plan) {
  context_.engines.arm(engine_, context_.tuning.engine, plan, survey_.inventory);
  vote_ = plan.vote;
  is_streaming_ = plan.store != nullptr && engine_->image().can_stream();
  if (plan.store != nullptr && !is_streaming_) {
    Blockers blockers;
    check_room_in_ram(context_, survey_, kUseStreamEngine, blockers);
    blockers.throw_if_any();
  }
  context_.report.engine = survey_.cuda.empty() ? "none" : engine_->name();
}

// Their kernels may be waiting for this node, even if it had not begun to use CUDA when it was
// surveyed. It has no gates by which to keep level with them, so it runs on and agrees to all.
void GpuPause::let_other_nodes_pause() const {
  while ((vote_(~0U) & kPausedBit) == 0) context_.cancellation().throw_if_requested();
  // With CUDA, that has to wait until the job is locked.
  if (survey_.cuda.empty()) refresh_processes(context_, survey_);
}

void GpuPause::lock() {
  if (vote_ && engine_->device() == nullptr) let_other_nodes_pause();
  paused_at_ = Clock::now();
  if (survey_.cuda.empty()) return;
  context_.cancellation().throw_if_requested();
  context_.monitor().begin_phase("lock", "gpu");
  engine_->lock(context_.tuning.lock_timeout);

  // Until now the job could fork, allocate and share.
  survey_.inventory = context_.gpus.inventory();
  refresh_processes(context_, survey_);
  share_out(survey_.inventory, engine_->job().processes);
  journal_.cuda = survey_.cuda = engine_->job().processes;
  Blockers blockers;
  const TrackedSharing sharing = context_.engines.sharing_among(survey_.cuda);
  blockers.add(unrestorable_imports(context_.gpus, survey_.cuda, survey_.inventory, sharing));
  if (!sharing.partners.empty() && engine_->device() == nullptr)
    blockers.add(needs_device_engine(*sharing.partners.begin()));
  check_restore_margin(survey_, blockers);
  if (!is_streaming_) {
    DeviceMover* const device = engine_->device();
    check_room_in_ram(context_, survey_, kSuspendToDisk, blockers,
                      [device] { return device != nullptr ? device->count_blank_bytes() : 0; });
  }
  blockers.throw_if_any();
  context_.journals.write(journal_);
}

std::vector<StreamInfo> GpuPause::checkpoint() {
  if (survey_.cuda.empty()) return {};
  const auto heed_cancellation = [&] { context_.cancellation().throw_if_requested(); };
  heed_cancellation();
  context_.monitor().begin_phase("gpu_checkpoint", "gpu");
  Checkpoint taken = engine_->checkpoint(heed_cancellation);
  store_late_chunks_ = std::move(taken.store_late_chunks);
  finish_late_chunks_ = std::move(taken.finish_late_chunks);
  // A holder may keep tracked memory on the card, so the drop in its use would say too little.
  if (engine_->device() == nullptr) narrow_hidden_use();
  return std::move(taken.streams);
}

void GpuPause::narrow_hidden_use() {
  std::vector<CudaProcess>& processes = engine_->job().processes;
  if (std::ranges::all_of(pids_of(processes),
                          [&](pid_t pid) { return survey_.inventory.names(pid); }))
    return;
  std::vector<std::uint64_t> images;
  for (const pid_t pid : pids_of(processes)) images.push_back(image_bound_of(context_, pid));
  narrow_shares(survey_.inventory, context_.gpus.inventory(), images, processes);
  journal_.cuda = survey_.cuda = processes;
  context_.journals.write(journal_);
}

std::optional<Error> GpuPause::restore(const StoredChunks& chunks,
                                       std::span<const StreamInfo> streams) {
  if (survey_.cuda.empty()) {
    report_pause();
    return std::nullopt;
  }
  const auto complete_streams = [&] {
    report_pause();
    if (!store_late_chunks_) return;
    context_.monitor().begin_phase("gpu_drain", "gpu");
    store_late_chunks_([&] { context_.cancellation().throw_if_requested(); });
    store_late_chunks_ = nullptr;
  };
  try {
    context_.monitor().expect(is_streaming_ ? survey_.gpu_bytes() : 0);
    engine_->prefetch(chunks, streams, context_.read_ahead_bytes());
    engine_->refill({.wait = {context_.tuning.wait_for_gpu, context_.cancellation()},
                     .after_unlock = complete_streams});
    return std::nullopt;
  } catch (const Error& error) {
    // Anything else may mean that the snapshot cannot be read back.
    if (error.outcome() != Outcome::kRefused && error.outcome() != Outcome::kDied) throw;
    if (store_late_chunks_) throw;
    return error;
  }
}

void GpuPause::finish_streams() {
  if (finish_late_chunks_)
    finish_late_chunks_([&] { context_.cancellation().throw_if_requested(); });
}

void GpuPause::report_pause() const { context_.report.paused_seconds = seconds_since(paused_at_); }

}  // namespace ckpt
