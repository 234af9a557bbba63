#pragma once

#include <string_view>

#include "core/engine/device/device_mover.h"
#include "core/engine/image_mover.h"
#include "core/gpu/reservation.h"

namespace ckpt {

/// How a job's GPU state is to come back. Any hook may be null, and may throw to give up.
struct Refill {
  /// What happens if a process dies before the job is unlocked. The error is thrown either way.
  enum class OnDeath { kLeaveOthersPaused, kLetOthersRun };

  GpuWait wait;
  Tick before_driver;  ///< Runs just before the driver is asked, the point of no return.
  Tick tick;
  Tick before_unlock;  ///< The state of every living process is back, and has passed its check.
  Tick after_unlock;   ///< The job's CUDA calls go on, and the movers are still in it.
  OnDeath on_death = OnDeath::kLeaveOthersPaused;
};

/// Takes a job's GPU state to a sink and back. It is the driver's cycle and the movers of memory,
/// and decides only in which order they act:
///
///   driver   DriverCycle, DriverCopy
///   stream   DriverCycle, AgentStream
///   device   DriverCycle, AgentStream, and a DeviceMover for the tracked memory
///
/// After arm, lock and checkpoint the GPUs are free, and CRIU can dump the processes. After
/// prefetch and refill the job runs, with nothing of ckpt's left in it.
///
/// Nothing is undone when an engine is destroyed. A refill starts from what the driver and the
/// processes say, so another engine, in another ckpt, can take it from any point, after the image
/// mover's finish_checkpoint. Processes that have died are passed over. Use it from one thread.
class GpuEngine {
 public:
  /// The movers are those of `job`. `host` and `pipeline` must outlive the engine.
  GpuEngine(GpuHost& host, Pipeline& pipeline, std::unique_ptr<GpuJob> job,
            std::unique_ptr<ImageMover> image, std::unique_ptr<DeviceMover> device = nullptr);

  /// As the manifest and the JSON have it.
  std::string_view name() const;
  GpuJob& job() const { return *job_; }
  DriverCycle& driver() { return driver_; }
  ImageMover& image() const { return *image_; }
  /// Null unless this is the device engine, which alone can take processes that share GPU memory.
  DeviceMover* device() const { return device_.get(); }

  /// Gets ready while the job still runs. The plan's stores must outlive the engine. The journal
  /// must have job() as this leaves it before the checkpoint.
  void arm(const CheckpointPlan& plan);
  /// Lets the job's GPU work finish, and blocks its CUDA calls. A `timeout` of 0 is no limit.
  void lock(Duration timeout);
  /// Takes the state off the GPU.
  Checkpoint checkpoint(const Tick& tick);

  /// What the movers must be given, by prefetch(), before a refill.
  std::vector<ExternalStream> external_streams() const;
  /// Starts to read the GPU's among `streams`. The processes need not exist yet. `chunks` must
  /// outlive the engine.
  void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                std::size_t window_bytes);
  /// Every chunk that was prefetched has passed its check. For a refill's tick.
  bool has_checked_all() const;
  /// Puts the state back once there is room, and lets the job run: the three steps below, in order.
  /// Throws unless every process then runs.
  void refill(const Refill& how);

  /// For callers that leave the other steps to another tool. restore() does not unlock.
  void restore(const Refill& how);
  void unlock();
  void disarm();

 private:
  /// Keeps the arbiter and other commands from giving GPU memory away.
  struct Reservation {
    UniqueFd claim;
    std::vector<HostLock> locks;
  };
  using Room = std::optional<Reservation>;

  bool finish_gpu_work(Duration patience);
  Room reserve_room(const std::vector<CudaProcess>& checkpointed, const Refill& how);
  void bring_back_tracked(const Refill& how, Room& room, Blockers& unpreemptible);
  void expect_running();

  GpuHost& host_;
  Pipeline& pipeline_;
  const std::unique_ptr<GpuJob> job_;
  DriverCycle driver_;
  const std::unique_ptr<ImageMover> image_;
  const std::unique_ptr<DeviceMover> device_;
  const Tick heed_cancellation_ = [this] { pipeline_.cancellation().throw_if_requested(); };
  Duration lock_timeout_{0};
  bool is_armed_ = false;
  bool is_restored_ = false;
};

}  // namespace ckpt
