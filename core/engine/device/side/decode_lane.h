#pragma once

#include "core/engine/device/side/side_context.h"

namespace ckpt {

/// One queue of work on one GPU, which has a copy engine bring a few payloads to GPU memory of its
/// own, and then decodes them. See EncodeLane for why. Use it from one thread at a time.
class DecodeLane {
 public:
  static constexpr std::size_t kChunksMax = 8;

  DecodeLane(SideContext& context, std::uint32_t gpu);
  DecodeLane(const DecodeLane&) = delete;
  DecodeLane& operator=(const DecodeLane&) = delete;
  ~DecodeLane();

  /// Queues the decoding of `items`, whose slots are in the pinned `ring`, to `addresses`. Those
  /// before must have been waited for.
  void decode(std::vector<tracker::Item> items, Bytes ring,
              std::span<const tracker::Address> addresses);
  bool is_busy() const { return !items_.empty(); }
  /// Waits for those items, and returns them.
  std::vector<tracker::Item> wait();

 private:
  const std::uint32_t gpu_;
  void* const context_;
  tracker::Address scratch_ = 0;
  tracker::Queues queues_;
  std::vector<tracker::Item> items_;
};

}  // namespace ckpt
