#include "core/pipeline/worker_pool.h"

#include <algorithm>
#include <utility>

#include "core/base/affinity.h"
#include "core/base/scope_exit.h"

namespace ckpt {

WorkerPool::WorkerPool(unsigned first, unsigned most) : most_(most) {
  ScopeExit undo([this] { stop(); });
  const std::lock_guard lock(mutex_);
  for (unsigned i = 0; i < first; ++i) threads_.emplace_back([this] { work(); });
  undo.dismiss();
}

WorkerPool::~WorkerPool() { stop(); }

void WorkerPool::post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  wake_.notify_one();
}

void WorkerPool::post(TaskGroup& group, std::function<void()> task) {
  group.start();
  post([&group, task = std::move(task)]() mutable {
    std::exception_ptr failure;
    try {
      std::exchange(task, nullptr)();
    } catch (...) {
      failure = std::current_exception();
    }
    group.finish(failure);
  });
}

void WorkerPool::confine_to(const cpu_set_t& cpus) {
  const std::lock_guard lock(mutex_);
  for (std::thread& thread : threads_) keep_on(thread.native_handle(), cpus);
}

void WorkerPool::work() {
  std::unique_lock lock(mutex_);
  for (;; --busy_) {
    wake_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    ++busy_;
    grow();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
  }
}

// One is kept free, for the next task to find.
void WorkerPool::grow() {
  try {
    while (!stopping_ && threads_.size() < std::min<std::size_t>(most_, busy_ + tasks_.size() + 1))
      threads_.emplace_back([this] { work(); });
  } catch (const std::system_error&) {
    return;  // at a limit on threads, the others do the work
  }
}

void WorkerPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

}  // namespace ckpt
