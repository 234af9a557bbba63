#pragma once

#include <functional>
#include <list>
#include <vector>

#include "core/engine/agent_link.h"
#include "core/gpu/driver.h"
#include "core/gpu/inventory.h"
#include "core/engine/ring_transfer.h"
#include "core/os/procfs.h"

namespace ckpt {

struct CudaProcess {
  ProcessId id;
  pid_t driver_thread = 0;
  std::vector<GpuUse> memory;
  std::uint32_t stream = 0;  ///< Of its GPU image, if that is streamed.

  /// An image holds the GPU memory in use, and a little more.
  std::uint64_t image_bytes_estimate() const;
};

/// Moves the GPU state of a job's CUDA processes, all of them in parallel. With an agent armed
/// this is the stream engine; without, the driver engine. Nothing is undone when it is destroyed:
/// every step starts from what the driver and the agents say, so another GpuJob, in another ckpt,
/// can go on from any point. Processes that have died are passed over.
class GpuJob {
 public:
  /// Called every poll interval during a long step. It may throw to give the step up.
  using Tick = std::function<void()>;

  /// `map` says where restore() is to put them.
  GpuJob(Pipeline& pipeline, std::vector<CudaProcess> processes, GpuMap map = {});

  const std::vector<CudaProcess>& processes() const { return processes_; }
  /// Of each process, in order; all zero where there is no agent.
  std::vector<AgentStatus> agent_statuses() const;

  /// Notes what each process holds now. Until they are locked, that can change.
  void measure(const Inventory& inventory);

  /// Runs the pipeline and the copy helpers near the job's GPUs.
  void place_near(const Inventory& inventory);

  /// Gives rings fewer spinning helpers, for when the job waits for a slower stage in any case.
  void spare_the_cores() { ring_core_divisor_ = 8; }

  /// Arms agents, so that the next checkpoint goes through their rings as cycle `id`.
  void arm_for_streaming(const std::string& id);
  /// Arms agents, so that the next checkpoint goes to the job's RAM quickly.
  void arm_for_ram(bool keep_buffer);
  /// Frees what agents keep from earlier cycles, so that CRIU need not dump it.
  void free_kept_memory();
  void disarm();

  void lock(Duration timeout);
  /// Takes the state off the GPU; what goes through rings is written to `store` when this returns.
  void checkpoint(ChunkStore* store, const Tick& tick);

  /// The rescue memory of each agent whose ring is armed.
  std::vector<UniqueFd> rescue_memory() const;
  /// Lets a checkpoint that was given up run to its end, into `store`.
  void finish_checkpoint(ChunkStore& store);

  /// Starts to read the images of `image_bytes`, one size per process. The processes need not
  /// exist yet. `extents` and `source` must outlive this object.
  void prefetch(std::span<const Extent> extents, RecordSource& source,
                const std::vector<std::uint64_t>& image_bytes, std::size_t window_bytes);
  /// Once the processes exist, turns the PIDs of their snapshot into ours.
  void identify(const PidMap& pids);
  /// Puts the state back on the GPU, once there is room. Streamed images need prefetch() first.
  /// `before_driver` runs just before the driver is asked, the point of no return.
  void restore(Duration wait_for_room, const Tick& before_driver, const Tick& tick);
  /// Every chunk that was prefetched has passed its check.
  bool has_checked_all() const;

  /// Unlocks all that are locked, even if some fail.
  void unlock();
  /// Throws a kDied error unless every process is alive and in `state`.
  void expect_state(GpuState state);

 private:
  AgentLink agent_of(const CudaProcess& process) const;
  void arm(const CudaProcess& process, agent::Request request) const;
  std::vector<const CudaProcess*> living() const;
  std::vector<const CudaProcess*> armed() const;
  std::vector<const CudaProcess*> in_state(GpuState state, const Tick& tick);
  template <typename Result>
  void await(const std::vector<std::shared_future<Result>>& calls, const char* what,
             const Tick& tick);
  std::list<RingDrain> start_draining(ChunkStore& store) const;
  template <typename Result>
  void drain_until(const std::vector<std::shared_future<Result>>& calls,
                   std::list<RingDrain>& drains, const Tick& tick);

  Pipeline& pipeline_;
  std::vector<CudaProcess> processes_;
  GpuMap map_;
  cpu_set_t cpus_{};
  unsigned ring_core_divisor_ = 2;
  std::map<std::uint32_t, RingFeed> feeds_;  // by stream
};

}  // namespace ckpt
