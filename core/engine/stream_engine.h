#pragma once

#include <list>

#include "core/engine/agent_link.h"
#include "core/engine/driver_engine.h"
#include "core/engine/ring_transfer.h"

namespace ckpt {

/// The driver's checkpoint with an agent in each process, which diverts the driver's copies through
/// a ring, or speeds them up in the job's RAM. It also restores processes that have no agent.
class StreamEngine : public DriverEngine {
 public:
  using DriverEngine::DriverEngine;

  std::string_view name() const override { return "stream"; }
  bool can_stream() const override { return true; }

  void arm(const CheckpointPlan& plan) override;
  std::vector<StreamInfo> checkpoint(const Tick& tick) override;

  std::vector<UniqueFd> rescue_memory() const override;
  void finish_checkpoint(ChunkStore& store) override;
  std::vector<ExternalStream> external_streams() const override;

  void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                std::size_t window_bytes) override;
  void restore(const RestoreOptions& options) override;
  bool has_checked_all() const override;
  void disarm() override;

  /// Frees what agents keep from earlier cycles, so that CRIU need not dump it.
  static void free_kept_memory(const std::vector<CudaProcess>& processes);

 protected:
  CheckpointPlan plan_;

 private:
  /// How many threads a copy in one process may take, the driver's own included.
  unsigned copy_threads(const CudaProcess& process, bool shares_with_codec) const;
  /// All zero where there is no agent.
  AgentStatus agent_status_of(const CudaProcess& process) const;
  const AgentLink& agent_of(const CudaProcess& process) const;
  void arm_agent(const CudaProcess& process, agent::Request request) const;
  void disarm_agents();
  std::vector<CudaProcess> armed() const;
  void drain_during(ChunkStore* store, const Tick& tick,
                    const std::function<void(const std::vector<CudaProcess>&, const Tick&)>& step);

  // Finding one takes milliseconds in a job with thousands of mappings.
  mutable std::map<pid_t, AgentLink> agents_;
  std::map<std::uint32_t, RingFeed> feeds_;  // by stream
};

}  // namespace ckpt
