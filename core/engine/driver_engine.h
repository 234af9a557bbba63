#pragma once

#include "core/engine/gpu_engine.h"

namespace ckpt {

/// The driver's own checkpoint, which leaves the state in the job's RAM. It rests on documented
/// behaviour only, and the other engines build on its steps.
class DriverEngine : public GpuEngine {
 public:
  DriverEngine(GpuHost& host, Pipeline& pipeline, GpuJob job)
      : host_(host), pipeline_(pipeline), job_(std::move(job)) {}

  std::string_view name() const override { return "driver"; }
  bool can_stream() const override { return false; }
  GpuJob& job() override { return job_; }
  void place_near(const Inventory& inventory) override;

  void arm(const CheckpointPlan& /*plan*/) override {}
  void lock(Duration timeout) override;
  std::vector<StreamInfo> checkpoint(const Tick& tick) override;

  std::vector<UniqueFd> rescue_memory() const override { return {}; }
  void finish_checkpoint(ChunkStore& /*store*/) override {}
  std::vector<ExternalStream> external_streams() const override { return {}; }

  void prefetch(const StoredChunks& /*chunks*/, std::span<const StreamInfo> /*streams*/,
                std::size_t /*window_bytes*/) override {}
  void restore(const RestoreOptions& options) override;
  bool has_checked_all() const override { return true; }
  void unlock() override;
  void disarm() override {}
  void expect_state(GpuState state) override;

 protected:
  /// For the restore of `checkpointed`, which holds the locks meanwhile.
  virtual std::vector<HostLock> reserve_room(const std::vector<CudaProcess>& checkpointed,
                                             const GpuWait& wait);
  std::vector<CudaProcess> living() const;
  /// Empty if they are not known.
  cpu_set_t cpus_near(const CudaProcess& process) const;
  /// The living processes that the driver says are in `state`. It answers only when the step under
  /// way is over.
  std::vector<CudaProcess> in_state(const std::vector<CudaProcess>& among, GpuState state,
                                    const Tick& tick);
  /// Makes `call` for each of `processes`, all at once, and waits for all.
  void call_each(const std::vector<CudaProcess>& processes, const char* what, const Tick& tick,
                 const std::function<std::shared_future<void>(pid_t)>& call);

  GpuHost& host_;
  Pipeline& pipeline_;
  GpuJob job_;

 private:
  std::map<std::uint32_t, cpu_set_t> near_cpus_;  // by stream

  /// Waits for all, and then throws the first failure.
  template <typename Result>
  void await(const std::vector<std::shared_future<Result>>& calls, const char* what,
             const Tick& tick);
};

}  // namespace ckpt
