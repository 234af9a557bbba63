#pragma once

#include <atomic>

#include "core/base/units.h"

namespace ckpt {

/// What a supervisor and the worker of one round tell each other while that runs. It lies in memory
/// that later forks share, and neither side ever waits for the other.
class RoundLink {
 public:
  RoundLink();
  RoundLink(const RoundLink&) = delete;
  RoundLink& operator=(const RoundLink&) = delete;
  ~RoundLink();

  // For the supervisor:

  /// True if the round has not yet paused the job, and now never will.
  bool call_off();
  /// The job is to end. A round that has not let it run on by then may end it.
  void give_notice();
  /// A process of the job has died. False if the snapshot was taken before.
  bool report_death();
  bool is_called_off() const;
  bool has_ended_job() const;
  /// Only of a round that has paused the job.
  Clock::time_point paused_at() const;

  // For the worker:

  /// Throws if the round has been called off.
  void begin_pause();
  void end_capture();
  bool has_notice() const;
  bool may_lack_a_process() const;
  void note_end_of_job();

 private:
  enum class Stage { kPreparing, kCalledOff, kPausing, kCaptured, kEnded };

  struct Shared {
    std::atomic<Stage> stage = Stage::kPreparing;
    std::atomic<Clock::time_point> paused_at;
    std::atomic<bool> has_notice = false;
    std::atomic<bool> has_death = false;
  };

  Shared* shared_ = nullptr;
};

}  // namespace ckpt
