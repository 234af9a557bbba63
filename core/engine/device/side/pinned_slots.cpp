#include "core/engine/device/side/pinned_slots.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>

#include "core/base/affinity.h"
#include "core/base/thread_group.h"

namespace ckpt {
namespace {

// The driver pins under a lock that the job's allocations need too, and this many take it 10 ms.
constexpr std::size_t kSlotsPerPiece = 128;
constexpr std::size_t kPinnedPieceBytes = kSlotsPerPiece * tracker::kSlotBytes;
// The kernel clears huge pages no faster for more.
constexpr int kPinningThreads = 4;

}  // namespace

PinnedSlots::PinnedSlots(std::size_t count)
    : memory_(Mapping::anonymous(count * tracker::kSlotBytes)),
      is_pinned_(round_up(count, kSlotsPerPiece) / kSlotsPerPiece) {}

MutableBytes PinnedSlots::piece(std::size_t number) const {
  const MutableBytes rest = memory_.bytes().subspan(number * kPinnedPieceBytes);
  return rest.first(std::min(rest.size(), kPinnedPieceBytes));
}

std::vector<std::uint32_t> PinnedSlots::pin(SideContext& context, const cpu_set_t& cpus,
                                            const std::function<bool()>& is_enough) {
  std::atomic<std::size_t> next = 0;
  const auto pin_some = [&] {
    keep_on(::pthread_self(), cpus);
    context.gpus().enter_any();
    for (std::size_t number = next++; number < is_pinned_.size() && !is_enough(); number = next++) {
      const MutableBytes bytes = piece(number);
      ::madvise(bytes.data(), bytes.size(), MADV_POPULATE_WRITE);
      if (tracker::driver().pin(bytes.data(), bytes.size(), tracker::kForEveryGpu)) return;
      is_pinned_[number] = 1;
    }
  };
  ThreadGroup threads;
  for (int i = 0; i < kPinningThreads; ++i) threads.start(pin_some);
  while (!threads.reap(kPollInterval)) {
  }
  std::vector<std::uint32_t> usable;
  for (std::uint32_t slot = 0; slot < memory_.bytes().size() / tracker::kSlotBytes; ++slot) {
    if (is_pinned_[slot / kSlotsPerPiece] != 0) usable.push_back(slot);
  }
  return usable;
}

void PinnedSlots::unpin(SideContext& context) {
  context.gpus().enter_any();
  for (std::size_t number = 0; number < is_pinned_.size(); ++number) {
    if (std::exchange(is_pinned_[number], 0) != 0)
      tracker::driver().unpin(piece(number).data()).ignore();
  }
}

}  // namespace ckpt
