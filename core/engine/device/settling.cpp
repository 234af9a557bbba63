#include "core/engine/device/settling.h"

#include <algorithm>
#include <span>
#include <utility>

namespace ckpt {
namespace {

// Work that ends sooner than this is taken to wait for nobody.
constexpr Clock::duration kShortestDwell = Duration(2);
// A poll that takes this long is stuck in the driver, behind the process's work.
constexpr Clock::duration kStuckPoll = Duration(20);
constexpr Clock::duration kLongestGrace = Duration(5);
constexpr int kGraceFactorMax = 16;
// A busy process may be the one to have the missing launch, on another stream or GPU.
constexpr Clock::duration kFirstNudge = Duration(100);

// A step shows in the vote that is on its way at the earliest, and surely in the second after it.
constexpr std::uint64_t kFewestVotesPerStep = 3;
constexpr std::uint64_t kMostVotesPerStep = 96;

constexpr unsigned kIdleBit = 1;
constexpr unsigned kNoStepBit = 2;
constexpr unsigned kInTimeBit = 4;

}  // namespace

Settling::Settling(std::size_t processes, Clock::time_point now)
    : processes_(processes, {.since = now, .seen_busy = now, .nudge_after = kFirstNudge}),
      start_(now) {}

bool Settling::should_catch_up(Process& idle, Clock::time_point now) {
  Process& awaited = *std::ranges::min_element(
      processes_, {}, [](const Process& one) { return std::pair(one.is_idle, one.since); });
  if (awaited.is_idle) return false;
  if (&awaited == &processes_.back() && votes_ < idle.active_at_vote + votes_per_step_)
    return false;
  const bool is_stuck = awaited.poll_start && now - *awaited.poll_start > kStuckPoll;
  const Clock::time_point seen_busy = is_stuck ? now : awaited.seen_busy;
  // The dwell grows, so that processes with long kernels of their own stop taking turns.
  if (seen_busy - awaited.since < std::max(kShortestDwell, (now - start_) / 4)) return false;
  // The ranks leave a collective a little apart, and a step within that time is one too many.
  if (seen_busy - idle.since < std::min(idle.last_work, kLongestGrace) * grace_factor_)
    return false;
  if (std::exchange(idle.was_awaited, false))
    grace_factor_ = std::min(2 * grace_factor_, kGraceFactorMax);
  awaited.was_awaited = true;
  return true;
}

bool Settling::begin_poll(std::size_t process, Clock::time_point now) {
  Process& one = processes_.at(process);
  one.poll_start = now;
  one.is_stepping = one.is_idle ? should_catch_up(one, now) : now - one.since > one.nudge_after;
  if (one.is_stepping && !one.is_idle) one.nudge_after *= 4;
  has_stepped_ |= one.is_stepping;
  return one.is_stepping;
}

void Settling::end_poll(std::size_t process, bool is_idle, Clock::time_point now) {
  Process& one = processes_.at(process);
  const Clock::time_point asked = std::exchange(one.poll_start, std::nullopt).value_or(now);
  if (std::exchange(one.is_stepping, false) || !is_idle) one.active_at_vote = votes_;
  if (!is_idle) one.seen_busy = asked;
  if (std::exchange(one.is_idle, is_idle) == is_idle) return;
  if (is_idle) one.last_work = now - one.since;
  one.since = is_idle ? now : asked;
}

bool Settling::are_idle(std::size_t first) const {
  return std::ranges::all_of(std::span(processes_).first(first),
                             [](const Process& one) { return one.is_idle && !one.is_stepping; });
}

unsigned Settling::begin_vote(bool is_in_time, Clock::time_point now) {
  processes_.back().poll_start = now;
  // News from other nodes is old, so a node that hurries to catch up with them runs past them. That
  // is fine once. But a node that has had to wait for the others goes slower from then on.
  const bool is_busy =
      !std::ranges::all_of(std::span(processes_).first(processes_.size() - 1), &Process::is_idle);
  busy_votes_ = is_busy ? busy_votes_ + 1 : 0;
  if (busy_votes_ == 2)
    votes_per_step_ = std::clamp(2 * votes_per_step_, kFewestVotesPerStep, kMostVotesPerStep);
  return (are_idle(processes_.size() - 1) ? kIdleBit : 0) |
         (std::exchange(has_stepped_, false) ? 0 : kNoStepBit) | (is_in_time ? kInTimeBit : 0);
}

// A node may let a launch through while its vote is on the way. It lets none through once it has
// heard that all are idle, so a second such vote without a step in between is final.
bool Settling::end_vote(unsigned bits, Clock::time_point now) {
  ++votes_;
  const bool are_all_idle = (bits & kIdleBit) != 0;
  end_poll(processes_.size() - 1, are_all_idle, now);
  const bool is_twice = std::exchange(were_all_idle_, are_all_idle) && are_all_idle;
  return (is_twice && (bits & kNoStepBit) != 0) || (bits & kInTimeBit) == 0;
}

}  // namespace ckpt
