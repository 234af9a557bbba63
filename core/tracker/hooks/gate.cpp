#include "core/tracker/hooks/gate.h"

#include <poll.h>
#include <sys/eventfd.h>

#include "core/tracker/futex.h"

namespace ckpt::tracker {
namespace {

constexpr timespec kStep{0, 100'000};

// Each thread has a stream that goes by 2, and in the functions that end in _ptsz also by 0.
std::pair<void*, pid_t> key_of(void* stream) {
  if (reinterpret_cast<std::uintptr_t>(stream) <= 2) return {nullptr, ::gettid()};
  return {stream, 0};
}

}  // namespace

void Gate::wait_until_open_to(Traffic traffic) {
  for (;;) {
    const State state = state_;
    const bool needs_wake = is_parked_ && traffic != Traffic::kQuiet;
    if (!needs_wake && state != kClosed &&
        (state != kNoNewCaptures || traffic != Traffic::kNewCapture)) {
      return;
    }
    if (std::int64_t none = 0; needs_wake && state == kParked &&
                               wanted_since_.compare_exchange_strong(none, now().count())) {
      ::eventfd_write(bell_, 1);
    }
    --calls_;
    // The job may be woken and parked again before this thread sleeps, and its wish is then gone.
    constexpr timespec kWishAgainAfter{0, 100'000'000};
    sleep_while(&state_, state, state == kParked ? &kWishAgainAfter : nullptr);
    ++calls_;
  }
}

void Gate::set(State state) {
  if (state_.exchange(state) > state) wake_all(&state_);
}

void Gate::set_parked(bool is_parked, int bell) {
  bell_ = bell;
  is_parked_ = is_parked;
  if (!is_parked) wanted_since_ = 0;
}

bool Gate::close(std::chrono::milliseconds patience, int client) {
  pollfd hang_up{client, 0, 0};
  for (const auto deadline = now() + patience; now() < deadline;) {
    set(has_captures() ? kNoNewCaptures : kClosed);
    if (state_ == kClosed && calls_ == 0 && !has_captures()) {
      launch_limit_.lift();
      return true;
    }
    if (::ppoll(&hang_up, 1, &kStep, nullptr) > 0) break;
  }
  open();
  return false;
}

void Gate::open() {
  launch_limit_.lift();
  set(is_parked_ ? kParked : kOpen);
}

void Gate::begin_capture(void* stream, void* context) {
  captures_[key_of(stream)] = context;
  capture_count_ = captures_.size();
}

void Gate::end_capture(void* stream) {
  captures_.erase(key_of(stream));
  capture_count_ = captures_.size();
}

void Gate::forget_captures(void* context) {
  std::erase_if(captures_, [context](const auto& entry) { return entry.second == context; });
  capture_count_ = captures_.size();
}

}  // namespace ckpt::tracker
