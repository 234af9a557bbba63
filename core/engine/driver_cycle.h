#pragma once

#include "core/engine/gpu_job.h"
#include "core/gpu/gpu_host.h"

namespace ckpt {

/// The driver's four steps, which free a process's contexts and build them again. Each is made for
/// all its processes at once, and throws only when no call is under way any more, unless a tick
/// throws. It rests on documented behaviour only. Use it from one thread.
class DriverCycle {
 public:
  /// What restore() calls along the way, if any process needs it.
  struct RestoreHooks {
    /// Comes first, with those processes. The driver loses a process for which it finds no room.
    std::function<void(const std::vector<CudaProcess>&)> reserve_room;
    Tick before_driver;  ///< Runs just before the driver is asked, the point of no return.
    Tick tick;
  };

  /// Keeps the references.
  DriverCycle(GpuHost& host, Pipeline& pipeline, const GpuJob& job)
      : host_(host), pipeline_(pipeline), job_(job) {}

  /// Lets their GPU work finish, and blocks their CUDA calls. A `timeout` of 0 is no limit.
  void lock(const std::vector<CudaProcess>& processes, Duration timeout, const Tick& tick);
  /// Has the driver copy each process's GPU state to its image. Returns their streams, still empty.
  std::vector<StreamInfo> checkpoint(const Tick& tick);
  /// Has the driver copy the image back, for each living process that is checkpointed.
  void restore(const RestoreHooks& hooks);
  void unlock(const std::vector<CudaProcess>& locked, const Tick& tick);

  /// Those of `among` that the driver says are in `state`. It answers only when the step under way
  /// is over.
  std::vector<CudaProcess> in_state(const std::vector<CudaProcess>& among, GpuState state,
                                    const Tick& tick);
  /// Throws unless every process of the job is alive and in `state`: kDied, if one is lost.
  void expect_state(GpuState state);

 private:
  void call_each(const std::vector<CudaProcess>& processes, const char* what, const Tick& tick,
                 const std::function<std::shared_future<void>(pid_t)>& call);
  /// Waits for all, and then throws the first failure.
  template <typename Result>
  void await(const std::vector<std::shared_future<Result>>& calls, const char* what,
             const Tick& tick);

  GpuHost& host_;
  Pipeline& pipeline_;
  const GpuJob& job_;
};

}  // namespace ckpt
