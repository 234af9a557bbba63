#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>

#include "core/base/wait.h"

namespace ckpt {

/// Counts work under way on other threads and keeps its first failure. Its destructor waits for
/// that work, so declare it after whatever the work uses.
class TaskGroup {
 public:
  TaskGroup() = default;
  TaskGroup(const TaskGroup&) = delete;
  TaskGroup& operator=(const TaskGroup&) = delete;
  ~TaskGroup() { wait(); }

  void start() {
    const std::lock_guard lock(mutex_);
    ++running_;
  }

  /// The last thing that a task does with anything its owner holds.
  void finish(const std::exception_ptr& failure = nullptr) {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = failure;
    --running_;
    changed_.notify_all();
  }

  /// Lets tasks that have not begun see that they need not.
  void fail(const std::exception_ptr& failure) {
    start();
    finish(failure);
  }

  bool failed() const {
    const std::lock_guard lock(mutex_);
    return failure_ != nullptr;
  }

  void throw_if_failed() const {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

  /// Waits, for one poll interval at most, until no more than `limit` tasks are under way.
  bool wait_briefly(std::size_t limit = 0) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, kPollInterval, [&] { return running_ <= limit; });
  }

  void wait() {
    WaitNotice notice("storage to finish the requests under way");
    while (!wait_briefly()) notice.tick(running());
  }

 private:
  std::size_t running() const {
    const std::lock_guard lock(mutex_);
    return running_;
  }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t running_ = 0;
  std::exception_ptr failure_;
};

}  // namespace ckpt
