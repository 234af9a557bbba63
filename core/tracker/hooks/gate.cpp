#include "core/tracker/hooks/gate.h"

#include <poll.h>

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
    if (state == kOpen || (state == kNoNewCaptures && traffic != Traffic::kNewCapture)) return;
    --calls_;
    sleep_while(&state_, state);
    ++calls_;
  }
}

void Gate::set(State state) {
  if (state_.exchange(state) > state) wake_all(&state_);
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
  set(kOpen);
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
