#pragma once

#include "core/engine/device/side/filled_block.h"
#include "core/gpu/reservation.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Decodes chunks into new blocks on one GPU, on a thread and in a context of its own. It leaves
/// the GPU as soon as it has ended. A failure only costs the blocks. Use it from one thread.
class GpuFill {
 public:
  struct Order {
    Gpu gpu;
    std::vector<Extent> chunks;  ///< By stream, and none of zeros.
    /// It begins only if the GPU has room for these, with its context besides.
    std::vector<GpuUse> needs;
    std::uint64_t earlier_bytes = 0;  ///< The part of those that earlier blocks take.
    std::size_t slots_max = 0;        ///< Of its ring.
  };
  /// In their order. A fill that has ended has reached them all.
  enum class Step { kHasRoom, kFilled, kGone };

  /// Starts at once. Keeps the references. The driver must be loaded.
  GpuFill(GpuHost& host, Pipeline& pipeline, RecordSource& source, Order order);
  GpuFill(const GpuFill&) = delete;
  GpuFill& operator=(const GpuFill&) = delete;
  ~GpuFill();

  /// It gives up unless it has its room, or is just taking it.
  void take_no_more_room() { room_wanted_.request(); }
  /// It also begins no more reads.
  void stop();
  /// Whether it reaches `step` within a poll interval.
  bool has_reached(Step step) const;

  /// What its blocks take of the GPU, without any that it may have begun to free.
  GpuUse room() const;
  /// After Step::kFilled.
  FilledBlocks take_blocks();

 private:
  class Work;

  void run();
  void reach(Step step);
  void keep_only_filled_blocks();

  GpuHost& host_;
  Pipeline& pipeline_;
  RecordSource& source_;
  const Order order_;
  Cancellation::Source room_wanted_;
  std::atomic<bool> is_stopped_ = false;

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  std::optional<Step> reached_;
  FilledBlocks blocks_;  // only the thread uses their contents, until Step::kFilled

  std::future<void> thread_;
};

}  // namespace ckpt
