#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "core/base/units.h"

namespace ckpt {

/// Decides which launches to let through, until every process's GPU work has finished at once.
///
/// A kernel of a collective waits for the other ranks' kernels, which they may not have launched.
/// Nothing says which kernels do, so the idle processes go on by one launch at a time for as long
/// as another stays busy. Each process is polled over and over. Not thread-safe.
class Settling {
 public:
  /// How much longer it may take than a wait for one process's work. A rank may be a thousand
  /// launches behind, which it must make one by one.
  static constexpr int kPatienceFactor = 8;
  /// One process alone seldom waits for a launch that it has yet to make.
  static bool is_needed(std::size_t processes, unsigned earlier_tries) {
    return processes > 1 || earlier_tries > 0;
  }

  Settling(std::size_t processes, Clock::time_point now);

  /// Whether this poll is to let one launch through.
  bool begin_poll(std::size_t process, Clock::time_point now);
  void end_poll(std::size_t process, bool is_idle, Clock::time_point now);
  bool is_over() const { return are_idle(processes_.size()); }

  /// For a job on several nodes, whose last "process" stands for all the others. This node's vote,
  /// which begins a poll of that one. One that is out of time ends the settling for all.
  unsigned begin_vote(bool is_in_time, Clock::time_point now);
  /// Takes the bits that all have set, and returns whether to stop. Every node gets the same
  /// answer.
  bool end_vote(unsigned bits, Clock::time_point now);

 private:
  struct Process {
    bool is_idle = false;
    Clock::time_point since;
    Clock::time_point seen_busy;  // when the last poll began that said so
    std::optional<Clock::time_point> poll_start;
    Clock::duration last_work{};
    Clock::duration nudge_after{};
    bool is_stepping = false;
    bool was_awaited = false;
    std::uint64_t active_at_vote = 0;  // when it last stepped or was busy
  };

  bool should_catch_up(Process& idle, Clock::time_point now);
  bool are_idle(std::size_t first) const;

  std::vector<Process> processes_;
  const Clock::time_point start_;
  int grace_factor_ = 1;
  bool has_stepped_ = false;  // since the last vote
  bool were_all_idle_ = false;
  std::uint64_t votes_ = 0;
  std::uint64_t busy_votes_ = 0;  // in a row
  std::uint64_t votes_per_step_ = 0;
};

}  // namespace ckpt
