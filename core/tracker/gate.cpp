#include "core/tracker/gate.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ckpt::tracker {
namespace {

constexpr timespec kStep{0, 100'000};

[[gnu::tls_model("initial-exec")]] thread_local unsigned depth = 0;

std::chrono::nanoseconds now() {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

// Each thread has a stream that goes by 2, and in the functions that end in _ptsz also by 0.
std::pair<void*, pid_t> key_of(void* stream) {
  if (reinterpret_cast<std::uintptr_t>(stream) <= 2) return {nullptr, ::gettid()};
  return {stream, 0};
}

}  // namespace

// A call counts itself before it looks, and close() looks after it has closed: one sees the other.
Gate::Passage::Passage(Gate& gate, bool begins_capture) : gate_(gate) {
  if (depth++ > 0) return;
  for (;;) {
    ++gate.calls_;
    const State state = gate.state_;
    if (state == kOpen || (state == kNoNewCaptures && !begins_capture)) return;
    --gate.calls_;
    ::syscall(SYS_futex, &gate.state_, FUTEX_WAIT_PRIVATE, state, nullptr, nullptr, 0);
  }
}

Gate::Passage::~Passage() {
  if (--depth == 0) --gate_.calls_;
}

void Gate::exempt_this_thread() { depth = 1; }

void Gate::set(State state) {
  if (state_.exchange(state) > state)
    ::syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

bool Gate::close(std::chrono::milliseconds patience, int client) {
  pollfd hang_up{client, 0, 0};
  for (const auto deadline = now() + patience; now() < deadline;) {
    set(has_captures() ? kNoNewCaptures : kClosed);
    if (state_ == kClosed && calls_ == 0 && !has_captures()) return true;
    if (::ppoll(&hang_up, 1, &kStep, nullptr) > 0) break;
  }
  open();
  return false;
}

void Gate::open() { set(kOpen); }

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
