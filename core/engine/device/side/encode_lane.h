#pragma once

#include "core/engine/device/side/pinned_slots.h"

namespace ckpt {

/// One queue of work on one GPU, which encodes a few chunks into GPU memory of its own, and then
/// has a copy engine take them to RAM. Kernels that wrote to RAM themselves would keep the GPU for
/// all that time, and the driver's work for the job would take twice as long. Use it from one
/// thread at a time.
class EncodeLane {
 public:
  static constexpr std::size_t kChunksMax = 8;

  EncodeLane(SideContext& context, std::uint32_t gpu);
  EncodeLane(const EncodeLane&) = delete;
  EncodeLane& operator=(const EncodeLane&) = delete;
  ~EncodeLane();

  /// Queues the encoding of `chunks`, which are at `addresses`. Those before must have been sent.
  void encode(std::span<const std::uint32_t> chunks, std::span<const tracker::Address> addresses,
              bool compress);
  /// Waits for all that is queued, and returns the items that have arrived since the last call.
  std::vector<tracker::Item> wait();
  /// The chunks that send() has yet to take.
  const std::vector<std::uint32_t>& unsent() const { return unsent_; }
  /// After wait(): queues the copy of each of those to one of `into`.
  void send(const PinnedSlots& slots, std::span<const std::uint32_t> into);

 private:
  const std::uint32_t gpu_;
  void* const context_;
  tracker::Address scratch_ = 0;
  tracker::PinnedMemory sizes_;
  tracker::Queues queues_;
  std::vector<std::uint32_t> unsent_;
  std::vector<tracker::Item> sent_;
};

}  // namespace ckpt
