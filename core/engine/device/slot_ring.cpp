#include "core/engine/device/slot_ring.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <numeric>

#include "core/engine/device/side/side_context.h"

namespace ckpt {

SlotRing::SlotRing(std::size_t chunks, std::size_t slots_max)
    : count_(static_cast<std::uint32_t>(
          std::clamp<std::size_t>(std::min(chunks / 4, slots_max), 2, kSlotsMax))),
      file_(::memfd_create("ckpt-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING)),
      free_(count_) {
  const std::size_t bytes = count_ * tracker::kSlotBytes;
  if (!file_ || ::ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    throw os_error("make memory to share with the job", errno);
  }
  memory_ = Mapping::shared(file_.get(), bytes);
  // Now, so that it counts against ckpt's memory limit and not the job's.
  ::madvise(memory_.bytes().data(), bytes, MADV_POPULATE_WRITE);
  std::iota(free_.begin(), free_.end(), 0);
}

void SlotRing::share_with(TrackerLink& link) const {
  const int fd = file_.get();
  link.call({.command = tracker::Command::kOpenRing, .count = count_}, {&fd, 1});
}

void SlotRing::pin(tracker::PinnedMemory& into, const tracker::Gpu& gpu) const {
  must_succeed(into.open(gpu, memory_.bytes().size(), file_.get()));
}

std::vector<std::uint32_t> SlotRing::take(std::size_t most, Duration patience) {
  std::unique_lock lock(mutex_);
  returned_.wait_for(lock, patience, [this] { return !free_.empty(); });
  const auto first = free_.end() - static_cast<std::ptrdiff_t>(std::min(most, free_.size()));
  std::vector<std::uint32_t> taken(first, free_.end());
  free_.erase(first, free_.end());
  return taken;
}

void SlotRing::give_back(std::uint32_t number) {
  const std::lock_guard lock(mutex_);
  free_.push_back(number);
  returned_.notify_one();
}

}  // namespace ckpt
