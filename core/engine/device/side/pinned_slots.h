#pragma once

#include <functional>

#include "core/base/mapping.h"
#include "core/engine/device/side/side_context.h"

namespace ckpt {

/// Private RAM in slots of tracker::kSlotBytes, to which the GPUs copy records that storage takes
/// in place. Any thread may use it.
class PinnedSlots {
 public:
  explicit PinnedSlots(std::size_t count);

  /// Fills the memory with pages near `cpus`, and pins them, until the driver refuses or
  /// `is_enough`, which several threads call. Returns the slots that can be used. Call it once.
  std::vector<std::uint32_t> pin(SideContext& context, const cpu_set_t& cpus,
                                 const std::function<bool()>& is_enough);
  /// Before the context ends. The bytes stay.
  void unpin(SideContext& context);

  MutableBytes bytes_of(std::uint32_t slot) const {
    return memory_.bytes().subspan(slot * tracker::kSlotBytes, tracker::kSlotBytes);
  }

 private:
  MutableBytes piece(std::size_t number) const;

  Mapping memory_;
  std::vector<std::uint8_t> is_pinned_;  // by piece
};

}  // namespace ckpt
