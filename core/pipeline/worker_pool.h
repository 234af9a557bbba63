#pragma once

#include <sched.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "core/pipeline/task_group.h"

namespace ckpt {

/// Threads that run tasks in order of arrival. Callers bound the queue.
class WorkerPool {
 public:
  explicit WorkerPool(unsigned threads) : WorkerPool(threads, threads) {}
  /// Starts with `first` threads. They start the others as tasks queue up, so that none inherits
  /// the namespaces or the signal mask of whoever posts.
  WorkerPool(unsigned first, unsigned most);
  /// Runs what is still queued.
  ~WorkerPool();

  /// `task` must not throw.
  void post(std::function<void()> task);
  /// Queues `task` as part of `group`, which gets its exception. What the task holds is released
  /// before the group learns of its end.
  void post(TaskGroup& group, std::function<void()> task);
  /// Keeps the threads, and any that they start, on those of `cpus` that the caller may use. Does
  /// nothing if there are none.
  void confine_to(const cpu_set_t& cpus);
  /// The most threads that it can have.
  unsigned size() const { return most_; }

 private:
  void work();
  void grow();
  void stop();

  const unsigned most_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  bool stopping_ = false;
  std::size_t busy_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace ckpt
