#pragma once

#include <functional>
#include <string_view>

#include "core/base/blockers.h"
#include "core/gpu/cuda_process.h"
#include "core/gpu/reservation.h"
#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// A job's CUDA processes, and where a restore is to put them.
struct GpuJob {
  std::vector<CudaProcess> processes;
  GpuMap map;
  std::string objection;  ///< To a faster engine, if ckpt has fallen back from one.
  Tolerance tolerance;    ///< For what goes wrong only as the job comes back.
};

/// Where the next checkpoint is to go.
struct CheckpointPlan {
  /// Null for the job's own RAM. An engine that cannot stream always uses that.
  ChunkStore* store = nullptr;
  std::string cycle;         ///< The ID of the snapshot that `store` writes.
  bool keep_buffer = false;  ///< In RAM: keep that memory after the restore, for the next time.
  bool spare_cores = false;  ///< The job waits for a slower stage in any case.
  /// If the job is to run on: the snapshot's own store, which may be slow or far away. What stays
  /// on the GPU meanwhile needs no safe copy, so an engine may put it here instead, and later.
  ChunkStore* late_store = nullptr;
  bool compress = true;  ///< On the GPU, where that costs no time.
};

/// GPU state that a living process lacks, and must be given from outside.
struct ExternalStream {
  pid_t pid = 0;
  std::uint32_t stream = 0;
  std::uint64_t bytes = 0;
  std::uint64_t chunk_count = 0;
  std::string cycle;  ///< The ID of the snapshot that has it.
};

/// Takes a job's GPU state to a sink, and back from a source, for all its processes in parallel.
///
///   arm, lock, checkpoint       The GPUs are then free, and CRIU can dump the processes.
///   prefetch, restore, unlock   The job runs. disarm then removes what is left of ckpt from it.
///
/// Nothing is undone when an engine is destroyed. The second row starts from what the driver and
/// the processes say, so another engine, in another ckpt, can take it from any point of either row,
/// after finish_checkpoint. Processes that have died are passed over. Use it from one thread.
class GpuEngine {
 public:
  /// Called every poll interval during a long step. It may throw to give the step up.
  using Tick = std::function<void()>;

  struct RestoreOptions {
    GpuWait wait;
    Tick before_driver;  ///< Runs just before the driver is asked, the point of no return.
    Tick tick;
  };

  virtual ~GpuEngine() = default;

  /// As the manifest and the JSON have it.
  virtual std::string_view name() const = 0;
  /// Whether it can take the state to a store, as opposed to the job's RAM only.
  virtual bool can_stream() const = 0;
  /// Whether it can take processes that have opened each other's tracked memory.
  virtual bool can_share() const { return false; }
  virtual GpuJob& job() = 0;
  /// About how much it could leave for save_late_chunks(), if the plan allows that. Nothing for an
  /// engine that never does.
  virtual std::optional<std::uint64_t> bytes_to_save_late(const Inventory& /*inventory*/) const {
    return std::nullopt;
  }
  /// Runs the pipeline and the engine's helpers near the job's GPUs.
  virtual void place_near(const Inventory& inventory) = 0;

  /// Gets ready while the job still runs. The plan's stores must outlive the engine. The journal
  /// must have job() as this leaves it before the checkpoint.
  virtual void arm(const CheckpointPlan& plan) = 0;
  /// Gives the plan's store what it can of the state while the job runs, until `is_enough`, which
  /// any thread may call. The checkpoint then moves only what has changed since.
  virtual void store_ahead(const std::function<bool()>& /*is_enough*/) {}
  /// Lets the job's GPU work finish, and blocks its CUDA calls. A `timeout` of 0 is no limit.
  virtual void lock(Duration timeout) = 0;
  /// Takes the state off the GPU; what is streamed has been written when this returns. Returns the
  /// streams by their numbers. One is empty if its bytes stayed in the job.
  virtual std::vector<StreamInfo> checkpoint(const Tick& tick) = 0;

  /// Memory that the job holds, for the rest of a checkpoint that was given up. None if there is no
  /// such checkpoint.
  virtual std::vector<UniqueFd> rescue_memory() const = 0;
  /// Lets such a checkpoint run to its end, into `store`.
  virtual void finish_checkpoint(ChunkStore& store) = 0;
  virtual std::vector<ExternalStream> external_streams() const = 0;

  /// Starts to read the GPU's among `streams`. The processes need not exist yet. `chunks` must
  /// outlive the engine.
  virtual void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                        std::size_t window_bytes) = 0;
  /// Puts the state back on the GPU, once there is room. External streams need prefetch() first.
  virtual void restore(const RestoreOptions& options) = 0;
  /// Every chunk that was prefetched has passed its check. Another thread reports this, so it may
  /// turn true a moment after restore() has returned.
  virtual bool has_checked_all() const = 0;
  /// Unlocks all that are locked, even if some fail.
  virtual void unlock() = 0;
  /// The streams of checkpoint() are not complete before save_late_chunks().
  virtual bool has_late_chunks() const { return false; }
  /// Puts them in the plan's late store, after unlock() and before disarm().
  virtual void save_late_chunks(const Tick& /*tick*/) {}
  virtual void disarm() = 0;

  /// Throws a kDied error unless every process is alive and in `state`.
  virtual void expect_state(GpuState state) = 0;
};

}  // namespace ckpt
