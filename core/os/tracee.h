#pragma once

#include <sys/types.h>

#include <optional>

#include "core/base/units.h"

namespace ckpt {

/// One thread of another process, stopped with ptrace for as long as this lives. Use it only on the
/// thread that made it.
class Tracee {
 public:
  /// What the kernel does with its process should ckpt die.
  enum class Fate { kGoesFree, kDiesWithUs };

  explicit Tracee(pid_t thread, Fate fate = Fate::kGoesFree);
  Tracee(const Tracee&) = delete;
  Tracee& operator=(const Tracee&) = delete;
  ~Tracee();

  pid_t id() const { return thread_; }

  /// Lets the thread run until it enters or leaves a system call. Its signals are delivered.
  void run_to_system_call(Clock::time_point deadline);
  /// A ptrace request on the stopped thread. Throws if it fails.
  void request(int operation, std::uint64_t address, void* data) const;

 private:
  /// The wait status of the next stop; nothing at the deadline. Throws if the thread has ended.
  std::optional<int> wait_for_stop(Clock::time_point deadline);
  void interrupt();

  pid_t thread_;
  bool stopped_ = false;
};

}  // namespace ckpt
