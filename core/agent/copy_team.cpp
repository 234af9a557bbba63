#include "core/agent/copy_team.h"

#include <x86intrin.h>

#include <algorithm>

#include "core/agent/copy_kernel.h"

namespace ckpt::agent {
namespace {

constexpr std::size_t kPartBytesMin = 64 * kKiB;
constexpr std::uint64_t kSpinCycles = 1'000'000;

bool perform(const Copy& copy) {
  if (copy.from == nullptr) {
    std::memset(copy.to, 0, copy.size);
    return true;
  }
  if (copy.skip_zeros != Copy::SkipZeros::kNever && is_zero({copy.from, copy.size}) &&
      (copy.skip_zeros == Copy::SkipZeros::kAlways || is_zero({copy.to, copy.size}))) {
    return false;
  }
  stream_copy(copy.to, copy.from, copy.size, copy.evict_source);
  return true;
}

Copy part_of(Copy copy, std::size_t offset, std::size_t size) {
  copy.to += offset;
  if (copy.from != nullptr) copy.from += offset;
  copy.size = std::min(size, copy.size - offset);
  return copy;
}

// Spins briefly, then lets other threads have the core: the one awaited may be among them.
template <typename Done>
void spin_until(Done done) {
  const std::uint64_t start = __rdtsc();
  while (!done()) {
    if (__rdtsc() - start > kSpinCycles) ::sched_yield();
    _mm_pause();
  }
}

}  // namespace

void CopyTeam::configure(unsigned helpers, const cpu_set_t& cpus) {
  cpus_ = cpus;
  limit_ = std::min(helpers, kHelpersMax);
  active_ = limit_;
}

void CopyTeam::stop() {
  for (unsigned i = 0; i < started_; ++i) {
    helpers_[i].state = Helper::State::kStop;
    helpers_[i].bell.ring();
  }
  for (unsigned i = 0; i < started_; ++i) {
    helpers_[i].thread.join();
    helpers_[i].state = Helper::State::kIdle;
  }
  started_ = limit_ = active_ = 0;
}

bool CopyTeam::run(const Copy& copy) {
  while (started_ < active_) {
    Helper& helper = helpers_[started_];
    if (helper.thread.start<&Helper::work>(&helper, cpus_)) {
      ++started_;
    } else {
      limit_ = active_ = started_;
    }
  }

  const std::size_t share = std::max(kPartBytesMin, round_up(copy.size / (active_ + 1) + 1, 64));
  unsigned posted = 0;
  for (std::size_t offset = share; offset < copy.size; offset += share) {
    Helper& helper = helpers_[posted++];
    helper.part = part_of(copy, offset, share);
    helper.state.store(Helper::State::kPosted, std::memory_order_release);
  }
  for (unsigned i = 0; i < posted; ++i) helpers_[i].bell.ring();

  bool wrote = perform(part_of(copy, 0, share));
  // A helper that is asleep or off its core must not delay the driver.
  for (unsigned i = 0; i < posted; ++i) helpers_[i].try_part();
  for (unsigned i = 0; i < posted; ++i) {
    spin_until([&] { return helpers_[i].state == Helper::State::kIdle; });
    wrote = wrote || helpers_[i].wrote;
  }
  return wrote;
}

Copy CopyTeam::Helper::try_part() {
  State expected = State::kPosted;
  if (state != expected || !state.compare_exchange_strong(expected, State::kTaken)) return {};
  const Copy taken = part;
  wrote = perform(taken);
  state.store(State::kIdle, std::memory_order_release);
  return taken;
}

void CopyTeam::Helper::prefetch(const std::byte* from, std::size_t size) const {
  for (std::size_t at = 0; at < size && state.load(std::memory_order_relaxed) == State::kIdle;
       at += 64) {
    _mm_prefetch(from + at, _MM_HINT_T1);
  }
}

void CopyTeam::Helper::work() {
  const auto called = [this] { return state == State::kPosted || state == State::kStop; };
  for (;;) {
    const std::uint64_t idle_since = __rdtsc();
    while (!called() && __rdtsc() - idle_since < kSpinCycles) _mm_pause();
    while (!bell.wait(called)) {
    }
    if (state == State::kStop) return;
    const Copy done = try_part();
    if (done.prefetch_distance != 0) prefetch(done.from + done.prefetch_distance, done.size);
  }
}

}  // namespace ckpt::agent
