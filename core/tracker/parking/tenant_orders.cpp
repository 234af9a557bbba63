// What the tenant does on the GPUs.

#include <cstdio>

#include "core/base/scope_exit.h"
#include "core/tracker/futex.h"
#include "core/tracker/hooks/rebinding.h"
#include "core/tracker/parking/change.h"
#include "core/tracker/parking/moves.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker {
namespace {

using namespace std::chrono_literals;
using parking::Order;

// Only quiet calls can be under way.
constexpr std::chrono::milliseconds kWakePatience(1000);

}  // namespace

std::unique_lock<std::mutex> Tenant::take_gpus() {
  std::unique_lock lock(tracker_.session_mutex, std::try_to_lock);
  if (lock && tracker_.status.is_paused != 0) lock.unlock();
  is_paused_ = !lock;
  // A session has marks of its own.
  if (is_paused_) work_.forget();
  return lock;
}

parking::Answer Tenant::obey(Master master, const Order& order) {
  if (order.kind == Order::Kind::kRefuse) {
    give_verdict(kRefused);
    return Answer::kDone;
  }
  if (order.kind == Order::Kind::kNoRoom) {
    if (!std::exchange(is_stranded_, true)) {
      static_cast<void>(::dprintf(
          STDERR_FILENO,
          "ckpt: process %d is parked, and other programs have the GPU memory that it needs in a "
          "form that cannot be parked. Its GPU calls wait until one of them ends: see "
          "nvidia-smi.\n",
          ::getpid()));
    }
    return Answer::kDone;
  }
  if (order.kind == Order::Kind::kRelease) {
    is_held_ = false;
    is_released_ = tracker_.gate.is_parked();
    next_wake_ = {};
    reporter_.note_failure({});
    return Answer::kDone;
  }
  const std::unique_lock gpus = take_gpus();
  if (!gpus) return Answer::kDeclined;
  switch (order.kind) {
    case Order::Kind::kMeasure:
      measure();
      return Answer::kDone;
    case Order::Kind::kSettle:
      return settle(order);
    case Order::Kind::kPark:
      return park(master, order);
    case Order::Kind::kGrant:
      return grant(master, order);
    default:
      return Answer::kFailed;
  }
}

void Tenant::watch_work() {
  const bool is_used = tracker_.gate.take_use();
  if (is_used) work_.forget();
  is_busy_ = !tracker_.gate.is_parked() && (is_used || (is_busy_ && !work_.has_settled()));
  if (is_busy_) last_use_ = now();
}

void Tenant::count_unmovable() {
  std::array<std::uint64_t, kGpusMax> movable{};
  for (const auto& [allocation, address] : tracker_.allocations.movable()) {
    if (!allocation->is_offered) movable[allocation->properties.gpu] += allocation->bytes;
  }
  for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu) {
    const bool has_context = tracker_.gpus[gpu].context != nullptr;
    // Only what is lent stays so. The rest may just be between its making and its mapping.
    const bool is_lasting = tracker_.status.id != 0 || !is_busy_ || !has_context;
    const std::uint64_t tracked = tracker_.status.gpus[gpu].tracked_bytes;
    unmovable_bytes_[gpu] = is_lasting ? tracked - (has_context ? movable[gpu] : 0) : 0;
  }
}

void Tenant::measure() {
  const bool is_asking = verdict_ == kAsked || verdict_ == kPending;
  const std::lock_guard contexts(tracker_.contexts_mutex);
  const std::lock_guard lock(tracker_.mutex);
  if (is_asking) {
    tracker_.gpus.attach(shortage_.gpu);
    driver().gpu_uuid(uuids_[shortage_.gpu].data(), shortage_.gpu).ignore();
  }
  const bool is_known = !tracker_.gpus.describe();
  for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu) {
    const bool has_context = tracker_.gpus[gpu].context != nullptr;
    free_bytes_[gpu] = is_known && has_context ? tracker_.status.gpus[gpu].free_bytes : 0;
  }
  if (is_asking && tracker_.gpus[shortage_.gpu].context == nullptr)
    free_bytes_[shortage_.gpu] = askers_free_bytes_;
  count_unmovable();
  is_measured_ = true;
  if (verdict_ != kAsked) return;
  // The call has failed with this much free, whatever its arguments say.
  const bool is_unexplained = shortage_.bytes == 0 || round_ > 0;
  wanted_bytes_ =
      std::max<std::uint64_t>(round_up(shortage_.bytes, gpu::kChunkBytes),
                              is_unexplained ? free_bytes_[shortage_.gpu] + gpu::kChunkBytes : 0);
  verdict_ = kPending;
}

parking::Answer Tenant::settle(const Order& order) {
  LaunchLimit& limit = tracker_.gate.launch_limit();
  if (!limit.is_imposed()) work_.forget();
  limit.impose();
  if (order.step != 0) limit.allow_one();
  // The next order comes as soon as this one is answered.
  ::usleep(100);
  return work_.has_settled() ? Answer::kDone : Answer::kDeclined;
}

Failure Tenant::load_kernels(std::chrono::milliseconds patience) {
  std::unique_lock lock(tracker_.mutex);
  bool has_all = true;
  for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu) {
    const std::uint64_t bytes =
        tracker_.status.gpus[gpu].tracked_bytes + tracker_.allocations.parked_bytes(gpu);
    has_all = has_all && (bytes == 0 || tracker_.gpus[gpu].has_kernels());
  }
  if (has_all) return {};
  lock.unlock();
  const Failure failure = prepare_kernels(tracker_, patience);
  lock.lock();
  tracker_.gpus.take_reserves();
  return failure;
}

// The marks keep the waits that follow from lasting for ever.
bool Tenant::finish_work(std::chrono::milliseconds patience) {
  const std::lock_guard contexts(tracker_.contexts_mutex);
  work_.forget();
  if (!wait_for_progress(tracker_, patience)) return false;
  return std::ranges::none_of(tracker_.gpus.all_contexts(), [](void* context) {
    return driver().set_context(context) || driver().wait_for_context();
  });
}

void Tenant::reopen() {
  bool is_parked = is_held_;
  for (std::size_t gpu = 0; gpu < kGpusMax; ++gpu)
    is_parked = is_parked || tracker_.allocations.parked_bytes(gpu) > 0;
  tracker_.gate.set_parked(is_parked, bell_.get());
  tracker_.gate.open();
}

parking::Answer Tenant::park(Master master, const Order& order) {
  Gate& gate = tracker_.gate;
  const std::chrono::milliseconds patience(order.milliseconds);
  const auto has_become_busy = [&] {
    if (order.only_if_idle == 0) return false;
    watch_work();
    return is_busy_;
  };
  const auto answer_for = [&](Failure failure) {
    reporter_.note_failure(failure);
    if (!failure) return Answer::kDone;
    return parking::is_lasting(failure.code) ? Answer::kFailed : Answer::kDeclined;
  };
  const ScopeExit carry_on([&] { gate.launch_limit().lift(); });
  if (has_become_busy()) return Answer::kDeclined;
  rebind_imports();
  if (tracker_.status.has_ungated != 0) return answer_for({parking::kUngated});
  if (const Failure failure = load_kernels(patience)) return answer_for(failure);
  if (!gate.close(patience, -1)) return Answer::kDeclined;
  if (has_become_busy() || (!gate.is_parked() && !finish_work(patience))) {
    gate.open();
    return Answer::kDeclined;
  }

  Failure failure;
  {
    const Change change;
    Departure departure(tracker_);
    failure = departure.plan(order);
    if (!failure) {
      reporter_.answer(master, order.number, Answer::kUnderWay);
      report();
      failure = departure.carry_out();
    }
  }
  is_held_ = is_held_ || (order.holds != 0 && !failure);
  is_released_ = is_released_ && !is_held_;
  is_busy_ = false;
  // A rank with nothing to give stops with the others all the same.
  gate.set_parked(true, bell_.get());
  gate.open();
  measure();
  return answer_for(failure);
}

parking::Answer Tenant::grant(Master master, const Order& order) {
  if (is_held_) return Answer::kDone;
  if (tracker_.gate.is_parked()) {
    reporter_.answer(master, order.number, Answer::kUnderWay);
    report();
    if (wake(order.is_final != 0 ? -1 : reporter_.socket_of(master))) return Answer::kDeclined;
  }
  if (order.is_final == 0 || verdict_ != kPending) return Answer::kDone;
  give_verdict(kGranted);
  open_grant_ = {order.number, now() + 1s};
  return Answer::kUnderWay;
}

Failure Tenant::wake(int socket) {
  Gate& gate = tracker_.gate;
  const Time since = gate.wanted_since() != Time(0) ? gate.wanted_since() : now();
  // Memory from cuMemCreate outlives its context, and a wake needs one.
  std::bitset<kGpusMax> retained;
  for (int gpu = 0; gpu < static_cast<int>(kGpusMax); ++gpu) {
    void* context = nullptr;
    retained[gpu] =
        tracker_.allocations.parked_bytes(gpu) > 0 && !driver().retain_primary(&context, gpu);
  }
  Failure failure = load_kernels(kWakePatience);
  if (!failure && !gate.close(kWakePatience, -1)) failure = {kTimedOut, "the job's calls"};
  const bool is_closed = !failure;
  if (is_closed) {
    const Change change;
    failure = wake_parked(tracker_, socket);
  }
  for (int gpu = 0; gpu < static_cast<int>(kGpusMax); ++gpu) {
    if (!retained[gpu]) continue;
    const std::lock_guard contexts(tracker_.contexts_mutex);
    driver().release_primary(gpu).ignore();
    tracker_.forget_if_ended(gpu);
  }
  if (is_closed) reopen();
  reporter_.note_failure(failure);

  if (failure && !parking::is_lasting(failure.code)) {
    next_wake_ = now() + 1ms * (1U << std::min(failed_wakes_++, 9U));
  } else if (failure) {
    // Nobody else may be there to tell, and the job would just seem to hang.
    if (failed_wakes_++ == 0) {
      static_cast<void>(::dprintf(
          STDERR_FILENO,
          "ckpt: cannot wake process %d: %s (%d). Its GPU calls wait while ckpt tries again. See "
          "dmesg for faults of the GPU, the RAM or the spill's disk.\n",
          ::getpid(), failure.call, failure.code));
    }
    next_wake_ = now() + 5s;
  } else {
    failed_wakes_ = 0;
    is_released_ = is_stranded_ = false;
    is_busy_ = true;
    last_use_ = now();
    ++wakes_;
    wake_time_ += last_use_ - since;
  }
  return failure;
}

}  // namespace ckpt::tracker
