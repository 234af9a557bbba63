#include "core/tracker/memory/managed_memory.h"

#include <sys/mman.h>

#include <bit>
#include <utility>

#include "core/format/limits.h"

namespace ckpt::tracker {

bool ManagedMemory::pin(Range& range) {
  const std::uint64_t bytes = round_up(range.bytes, AdviceMap::kPageBytes);
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return false;
  range.address = std::bit_cast<Address>(memory);
  ::madvise(memory, bytes, MADV_HUGEPAGE);
  // A child does not get the driver's own either. And after a fork, a write by the CPU could move
  // a page away from the GPU.
  if (::madvise(memory, bytes, MADV_DONTFORK) != 0 || driver().pin(memory, bytes, kForEveryGpu)) {
    ::munmap(memory, bytes);
    return false;
  }
  Address on_gpus = 0;
  if (!driver().pinned_address(&on_gpus, memory, 0) && on_gpus == range.address) return true;
  unpin(range);
  return false;
}

// What the driver still counts as pinned stays mapped, since its Restore would pin that again.
void ManagedMemory::unpin(const Range& range) {
  void* memory = std::bit_cast<void*>(range.address);
  int type = 0;
  if (!driver().unpin(memory) ||
      driver().pointer_attribute(&type, kMemoryTypeAttribute, range.address)) {
    ::munmap(memory, range.bytes);
  }
}

void ManagedMemory::add(Range range) {
  const Address address = range.address;
  // The driver has used the address again, so what was there has ended in some unseen way.
  take_drivers(address);
  if (range.obstacle) {
    ++status_.count_of(*range.obstacle);
  } else {
    pinned_bytes_ += range.bytes;
  }
  ranges_.insert_or_assign(address, std::move(range));
}

ManagedMemory::Range* ManagedMemory::find(Address address) {
  const auto next = ranges_.upper_bound(address);
  if (next == ranges_.begin()) return nullptr;
  Range& range = std::prev(next)->second;
  return !range.obstacle && address - range.address < range.bytes ? &range : nullptr;
}

std::optional<ManagedMemory::Range> ManagedMemory::take_drivers(Address address) {
  const auto entry = ranges_.find(address);
  if (entry == ranges_.end()) return std::nullopt;
  const std::optional<Obstacle> obstacle = entry->second.obstacle;
  if (!obstacle) return std::nullopt;
  --status_.count_of(*obstacle);
  return std::move(ranges_.extract(entry).mapped());
}

void ManagedMemory::doom(Address address) {
  doomed_.push_back(std::move(ranges_.extract(address).mapped()));
  pinned_bytes_ -= doomed_.back().bytes;
}

std::vector<ManagedMemory::Range> ManagedMemory::take_doomed() {
  return std::exchange(doomed_, {});
}

void ManagedMemory::forget_context(void* context) {
  for (auto entry = ranges_.begin(); entry != ranges_.end();) {
    const Range& range = (entry++)->second;
    if (range.context == context && !take_drivers(range.address)) doom(range.address);
  }
  std::erase_if(doomed_, [context](const Range& range) {
    if (range.context == context) unpin(range);
    return range.context == context;
  });
}

}  // namespace ckpt::tracker
