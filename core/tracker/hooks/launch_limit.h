#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace ckpt::tracker {

/// Blocks the job's launches, and lets ckpt pass them one by one. All other calls go on, since
/// a running kernel may depend on a thread that makes them.
class LaunchLimit {
 public:
  /// Launches pass freely while `captures` is not 0, since a capture must end before a pause.
  explicit LaunchLimit(const std::atomic<std::size_t>& captures) : captures_(captures) {}

  /// For the job's threads, around each launch.
  void enter() {
    // A launch is counted before it checks the limit or takes a credit, so is_launching() cannot
    // miss it.
    ++launching_;
    if (until_ != 0) [[unlikely]]
      wait_for_credit();
  }
  void leave() {
    ++launches_;
    --launching_;
  }

  /// The limit ends by itself after `lapse`, so that a ckpt which hangs cannot hang the job.
  void impose(std::chrono::seconds lapse = std::chrono::seconds(1));
  bool is_imposed() const { return until_ != 0; }
  void lift();
  /// Lets a launch go, if one is waiting.
  void allow_one();

  bool is_launching() const { return credits_ != 0 || launching_ != 0; }
  /// How many launches the job has made.
  std::uint64_t launches() const { return launches_; }

 private:
  bool is_in_force() const;
  void wait_for_credit();

  const std::atomic<std::size_t>& captures_;
  std::atomic<std::int64_t> until_ = 0;  // in nanoseconds
  std::atomic<std::uint32_t> credits_ = 0;
  std::atomic<std::uint32_t> waiting_ = 0;
  std::atomic<std::uint32_t> launching_ = 0;
  std::atomic<std::uint64_t> launches_ = 0;
};

}  // namespace ckpt::tracker
