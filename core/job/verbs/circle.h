#pragma once

#include "core/job/verbs/single_step.h"

namespace ckpt {

/// A tracked process and those that share GPU memory with it, for callers that take one process at
/// a time. None of them can leave its GPU alone, so the first call moves them all. A note in the
/// state directory keeps the state that each of the others seems to be in, until its own call.
class Circle {
 public:
  /// Nothing if the tracker cannot be used: `pid` has none, CRIU is the caller, a member is traced,
  /// or a ckpt command has paused it. Waits for other calls on the circle, and then keeps them
  /// away.
  static std::optional<Circle> around(const Context& context, pid_t pid);

  /// The process is `seeming` to be in a state, and is to seem to be in `goal`. A checkpoint that
  /// fails leaves all as they were.
  void move(GpuState seeming, GpuState goal, const StepOptions& options);

 private:
  Circle(const Context& context, std::vector<ProcessId> members, HostLock turn);

  std::vector<CudaProcess> cuda_processes() const;
  void leave_running(GpuState goal, Duration lock_timeout) const;
  void come_back(GpuState from, GpuState goal, const GpuMap& map) const;

  const Context& context_;
  std::vector<ProcessId> members_;
  HostLock turn_;
};

/// What a process that the driver says is in the state `real` seems to be in.
GpuState seeming_state_of(ProcessId id, GpuState real);

}  // namespace ckpt
