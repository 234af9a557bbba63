#pragma once

#include "core/engine/driver_cycle.h"

namespace ckpt {

/// Looks after the driver's image, the bytes that it copies during its checkpoint and its restore.
/// A mover keeps its state in the job, so one in another ckpt can go on from any point. Processes
/// that have died are passed over. Use it from one thread.
class ImageMover {
 public:
  virtual ~ImageMover() = default;

  /// Whether it can take the image to a store, as opposed to the job's RAM only.
  virtual bool can_stream() const = 0;
  /// Gets ready while the job still runs. The plan's stores must outlive the mover.
  virtual void arm(const CheckpointPlan& plan) = 0;
  /// Removes from the job what arm() or restore() has put there.
  virtual void disarm() = 0;

  /// Takes the driver's step. What is streamed has been written when this returns.
  virtual Checkpoint checkpoint(DriverCycle& driver, const Tick& tick) = 0;
  /// Memory of the job's, for the rest of a checkpoint that was given up. None if there is no such
  /// checkpoint.
  virtual std::vector<UniqueFd> rescue_memory() const = 0;
  /// Lets such a checkpoint run to its end, into `store`.
  virtual void finish_checkpoint(DriverCycle& driver, ChunkStore& store) = 0;

  /// The images that are not in their processes.
  virtual std::vector<ExternalStream> external_streams() const = 0;
  /// Starts to read those. The processes need not exist yet. `chunks` must outlive the mover.
  virtual void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                        std::size_t window_bytes) = 0;
  /// Takes the driver's step, and gives it what was prefetched.
  virtual void restore(DriverCycle& driver, const DriverCycle::RestoreHooks& hooks) = 0;
  /// Every chunk that was prefetched has passed its check. Another thread reports this, so it may
  /// turn true a moment after restore() has returned.
  virtual bool has_checked_all() const = 0;
};

/// Leaves the copying to the driver, and so the image in the job's RAM.
class DriverCopy : public ImageMover {
 public:
  bool can_stream() const override { return false; }
  void arm(const CheckpointPlan& /*plan*/) override {}
  void disarm() override {}

  Checkpoint checkpoint(DriverCycle& driver, const Tick& tick) override {
    return {driver.checkpoint(tick)};
  }
  std::vector<UniqueFd> rescue_memory() const override { return {}; }
  void finish_checkpoint(DriverCycle& /*driver*/, ChunkStore& /*store*/) override {}

  std::vector<ExternalStream> external_streams() const override { return {}; }
  void prefetch(const StoredChunks& /*chunks*/, std::span<const StreamInfo> /*streams*/,
                std::size_t /*window_bytes*/) override {}
  void restore(DriverCycle& driver, const DriverCycle::RestoreHooks& hooks) override {
    driver.restore(hooks);
  }
  bool has_checked_all() const override { return true; }
};

}  // namespace ckpt
