#pragma once

#include <condition_variable>
#include <mutex>

#include "core/base/mapping.h"
#include "core/engine/device/tracker_link.h"

namespace ckpt {

namespace tracker {
struct Gpu;
class PinnedMemory;
}  // namespace tracker

/// Memory that ckpt shares with a job, where the GPU's kernels write and read records that storage
/// takes and fills in place. The job can write to it at any time. Any thread may use it.
class SlotRing {
 public:
  /// A batch for the GPU, and two for storage.
  static constexpr std::size_t kSlotsMax = std::size_t{3} * gpu::kBatchChunksMax;

  /// Has no more slots than `chunks` need, since pinning them takes time.
  explicit SlotRing(std::size_t chunks, std::size_t slots_max = kSlotsMax);

  /// Has the tracker pin it, for the rest of its session.
  void share_with(TrackerLink& link) const;
  /// Or pins it `into` ckpt's own context on `gpu`.
  void pin(tracker::PinnedMemory& into, const tracker::Gpu& gpu) const;
  MutableBytes slot(std::uint32_t number) const {
    return memory_.bytes().subspan(number * tracker::kSlotBytes, tracker::kSlotBytes);
  }

  /// Up to `most` free slots. None if none came free within `patience`.
  std::vector<std::uint32_t> take(std::size_t most, Duration patience);
  void give_back(std::uint32_t number);

 private:
  const std::uint32_t count_;
  UniqueFd file_;
  Mapping memory_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::uint32_t> free_;
};

}  // namespace ckpt
