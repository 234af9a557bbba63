#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/base/units.h"
#include "core/pipeline/trace.h"

namespace ckpt {

/// Counts one more of something for as long as it lives.
class Counted {
 public:
  explicit Counted(std::atomic<int>& gauge) : gauge_(gauge) { ++gauge_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --gauge_; }

 private:
  std::atomic<int>& gauge_;
};

/// Watches one command: its phases, its progress, and which stage the others are waiting for.
/// Any thread may use it.
class Monitor {
 public:
  /// What the stages report.
  struct Gauges {
    std::atomic<std::uint64_t> plain_bytes = 0;   ///< Through the codec, either way.
    std::atomic<std::uint64_t> stored_bytes = 0;  ///< Through storage, either way.
    std::atomic<std::uint64_t> sent_bytes = 0;    ///< To a peer or a pipe.
    std::atomic<int> storage_requests = 0;
    std::atomic<int> waiting_for_storage = 0;  ///< Threads.
    std::atomic<int> tasks_queued = 0;
    std::atomic<int> tasks_running = 0;
  };

  struct Progress {
    std::string phase;
    std::uint64_t done_bytes = 0;
    std::uint64_t expected_bytes = 0;
    double seconds = 0;
  };

  using PhaseTimes = std::vector<std::pair<std::string, double>>;

  explicit Monitor(bool tracing = false);
  ~Monitor();

  Gauges& gauges() { return gauges_; }
  Trace& trace() { return trace_; }

  /// Ends the current phase and begins the next. Time in which neither storage nor the codec is
  /// holding things up is put down to `limiter`. An empty name only ends the phase.
  void begin_phase(const std::string& name, const std::string& limiter);
  /// Starts the progress bar anew.
  void expect(std::uint64_t plain_bytes);

  Progress progress() const;
  /// Seconds per finished phase, in order of first appearance.
  PhaseTimes phases() const;
  /// The stage that the command waited for most: "storage", "codec", or a phase's limiter.
  std::string limiting_stage() const;

 private:
  void sample_until_stopped();
  const std::string& current_limiter() const;

  Gauges gauges_;
  Trace trace_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::string phase_;
  std::string limiter_;
  Clock::time_point phase_start_;
  PhaseTimes phases_;
  std::uint64_t expected_bytes_ = 0;
  std::uint64_t bytes_at_expect_ = 0;
  Clock::time_point expect_time_ = Clock::now();
  std::map<std::string, int> samples_;
  std::thread sampler_;
};

}  // namespace ckpt
