#pragma once

#include "core/engine/image_mover.h"
#include "core/engine/stream/agent_link.h"
#include "core/engine/stream/ring_transfer.h"

namespace ckpt {

/// Moves the image with an agent in each process, which diverts the driver's copies through a ring,
/// or speeds them up in the job's RAM. It also restores processes that have no agent.
class AgentStream final : public ImageMover {
 public:
  /// Keeps the references.
  AgentStream(Pipeline& pipeline, const GpuJob& job) : pipeline_(pipeline), job_(job) {}

  bool can_stream() const override { return true; }
  void arm(const CheckpointPlan& plan) override;
  void disarm() override;

  Checkpoint checkpoint(DriverCycle& driver, const Tick& tick) override;
  std::vector<UniqueFd> rescue_memory() const override;
  void finish_checkpoint(DriverCycle& driver, ChunkStore& store) override;

  std::vector<ExternalStream> external_streams() const override;
  void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                std::size_t window_bytes) override;
  void restore(DriverCycle& driver, const DriverCycle::RestoreHooks& hooks) override;
  bool has_checked_all() const override;

  /// Frees what agents keep from earlier checkpoints, so that CRIU need not dump it.
  static void free_kept_memory(const std::vector<CudaProcess>& processes);

 private:
  /// How many threads a copy in one process may take, the driver's own included.
  unsigned copy_threads(const CudaProcess& process, bool shares_with_codec) const;
  /// All zero where there is no agent.
  AgentStatus agent_status_of(const CudaProcess& process) const;
  const AgentLink& agent_of(const CudaProcess& process) const;
  void arm_agent(const CudaProcess& process, agent::Request request) const;
  std::vector<CudaProcess> armed() const;
  std::vector<RingMemory> drain_during(
      ChunkStore* store, const Tick& tick,
      const std::function<void(const std::vector<CudaProcess>&, const Tick&)>& step);

  Pipeline& pipeline_;
  const GpuJob& job_;
  CheckpointPlan plan_;
  // Finding an agent takes milliseconds in a job with thousands of mappings.
  mutable std::map<pid_t, AgentLink> agents_;
  std::map<std::uint32_t, RingFeed> feeds_;  // by stream
};

}  // namespace ckpt
