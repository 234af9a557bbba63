#pragma once

#include <chrono>
#include <future>
#include <string>
#include <thread>
#include <utility>

#include "core/base/cancellation.h"
#include "core/base/units.h"

namespace ckpt {

/// How long a wait may sleep before it looks for failures and interruptions again.
inline constexpr Duration kPollInterval{10};

/// Tells the user, once, what a wait is for if it lasts more than a few seconds.
class WaitNotice {
 public:
  explicit WaitNotice(std::string subject) : subject_(std::move(subject)) {}

  /// Call while waiting. A changed `progress` starts the patience anew.
  void tick(std::uint64_t progress = 0);
  /// Time since the start, or since `progress` last changed.
  Clock::duration stalled_for() const { return Clock::now() - last_change_; }

 private:
  std::string subject_;
  Clock::time_point last_change_ = Clock::now();
  std::uint64_t progress_ = 0;
};

/// Asks `is_over` at every `interval` until it says so. Throws if `cancellation` comes first.
template <typename Condition>
void poll_until(Condition is_over, std::string subject, const Cancellation& cancellation,
                Duration interval = kPollInterval) {
  for (WaitNotice notice(std::move(subject)); !is_over(); notice.tick()) {
    cancellation.throw_if_requested();
    std::this_thread::sleep_for(interval);
  }
}

template <typename Future>
bool is_ready(const Future& future, Duration patience = Duration(0)) {
  return future.wait_for(patience) == std::future_status::ready;
}

/// Runs `call` on a thread that nothing joins, for calls that may never return. `call` must own
/// all that it uses.
template <typename Call>
auto run_detached(Call call) {
  std::packaged_task<decltype(call())()> task(std::move(call));
  auto result = task.get_future().share();
  std::thread(std::move(task)).detach();
  return result;
}

}  // namespace ckpt
