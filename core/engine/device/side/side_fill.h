#pragma once

#include "core/engine/device/side/gpu_fill.h"
#include "core/engine/gpu_job.h"

namespace ckpt {

/// The host memory that a fill is taken to need on each GPU, for its ring and its context.
inline constexpr std::uint64_t kRamPerGpuFill = 256 * kMiB;

/// What to put on the GPUs before a job's processes can take it.
struct FillPlan {
  const StoredChunks& chunks;  ///< Must outlive the fill.
  std::span<const StreamInfo> streams;
  const Inventory& inventory;
  GpuMap map;
  std::vector<GpuUse> needs;  ///< All of the job's, on the GPUs that it moves to.
  FilledBlocks earlier;       ///< From the pre-copy of a migration.
  bool may_make_contexts = true;
};

/// Decodes a job's tracked memory into blocks on its GPUs while CRIU builds its processes. The
/// store keeps every chunk, so whatever this leaves out or loses costs only time. It passes over a
/// GPU that has too little room, or too little to fill.
///
///   CRIU works          constructor
///   the driver works    before_driver, room, [give_up]
///   the trackers work   take_blocks, wait_until_gone
///
/// Use it from one thread. Destroying it gives up at any point.
class SideFill {
 public:
  /// Keeps the references. The driver must be loaded.
  SideFill(GpuHost& host, Pipeline& pipeline, FillPlan plan);

  /// Takes no more room. It goes on filling only if storage would otherwise idle.
  void before_driver(const Tick& tick);
  /// The GPU memory that it has, and that the job will need in its place.
  std::vector<GpuUse> room() const;
  /// Frees all that it has on the GPUs.
  void give_up(const Tick& tick);

  /// Waits until it has filled all that it is going to.
  void finish(const Tick& tick) { wait_for(GpuFill::Step::kFilled, tick); }
  /// Stops it, and returns what it has filled, once.
  FilledBlocks take_blocks(const Tick& tick);
  /// After take_blocks(): waits until it has no context.
  void wait_until_gone(const Tick& tick) { wait_for(GpuFill::Step::kGone, tick); }

 private:
  void wait_for(GpuFill::Step step, const Tick& tick) const;

  Trace& trace_;
  const bool is_source_immediate_;
  std::map<std::string, std::uint64_t> tracked_bytes_;  // by GPU
  FilledBlocks earlier_;
  std::list<GpuFill> fills_;
};

}  // namespace ckpt
