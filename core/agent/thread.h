#pragma once

#include <csignal>

#include "core/base/affinity.h"

namespace ckpt::agent {

/// A thread of the agent's, which takes none of the job's signals. Like all the agent's state it
/// has no destructor, since the job may exit at any moment: its owner joins it when it is disarmed.
class Thread {
 public:
  /// Runs `owner->*Body()`, on those of `cpus` that the job may use. False if it cannot.
  template <auto Body, typename Owner>
  bool start(Owner* owner, const cpu_set_t& cpus) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const auto run = [](void* self) -> void* {
      (static_cast<Owner*>(self)->*Body)();
      return nullptr;
    };
    running_ = pthread_create(&handle_, nullptr, run, owner) == 0;
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (running_) keep_on(handle_, cpus);
    return running_;
  }

  void join() {
    if (running_) pthread_join(handle_, nullptr);
    running_ = false;
  }

 private:
  pthread_t handle_{};
  bool running_ = false;
};

}  // namespace ckpt::agent
