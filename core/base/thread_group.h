#pragma once

#include <future>
#include <list>

#include "core/base/wait.h"

namespace ckpt {

/// A thread per piece of work that blocks on a pipe, which would starve a fixed pool. Its
/// destructor waits for them all. Use it from one thread.
class ThreadGroup {
 public:
  template <typename Work>
  void start(Work work) {
    threads_.push_back(std::async(std::launch::async, std::move(work)));
  }

  /// Forgets the threads that have ended, and rethrows a failure. True if none is left.
  bool reap(Duration patience = Duration(0)) {
    for (auto thread = threads_.begin(); thread != threads_.end();) {
      if (!is_ready(*thread, std::exchange(patience, {}))) {
        ++thread;
        continue;
      }
      std::future<void> ended = std::move(*thread);
      thread = threads_.erase(thread);
      ended.get();
    }
    return threads_.empty();
  }

 private:
  std::list<std::future<void>> threads_;
};

}  // namespace ckpt
