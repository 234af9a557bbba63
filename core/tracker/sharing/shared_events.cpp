#include "core/tracker/sharing/shared_events.h"

#include <sys/mman.h>

#include <bit>

namespace ckpt::tracker {
namespace {

constexpr std::uint32_t kSlots = 8192;
constexpr std::size_t kTableBytes = kSlots * sizeof(SharedEvents::Slot);
constexpr std::uint64_t kOurs = 0;

// Each time, since the pinning ends with the context that it was done in.
Failure pin(SharedEvents::Slot* table) {
  return pin_in_place(std::bit_cast<Address>(table), kTableBytes);
}

}  // namespace

Failure SharedEvents::add_table(std::uint64_t lender, int fd) {
  if (has_table(lender)) return {};
  void* table = ::mmap(nullptr, kTableBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (table == MAP_FAILED) return {kOutOfMemory};
  ::madvise(table, kTableBytes, MADV_DONTFORK);
  tables_.emplace(lender, static_cast<Slot*>(table));
  return {};
}

void SharedEvents::add(void* event, const Event& entry) {
  events_.insert_or_assign(event, entry);
  count_ = events_.size();
}

// Slots are taken in turn, so that a process which still has an old one open is long done with it.
Failure SharedEvents::add_own(void* event) {
  if (own_table() < 0) own_file_ = make_shared_file("ckpt-shared-events", kTableBytes);
  CKPT_TRY(add_table(kOurs, own_table()));
  CKPT_TRY(pin(tables_[kOurs]));
  is_taken_.resize(kSlots);
  for (std::uint32_t tries = 0; tries < kSlots; ++tries) {
    const std::uint32_t number = next_slot_++ % kSlots;
    if (is_taken_[number]) continue;
    is_taken_[number] = true;
    Slot* slot = tables_[kOurs] + number;
    add(event, {slot, number, slot->last_record});
    return {};
  }
  return {kOutOfMemory};
}

Failure SharedEvents::add_opened(void* event, std::uint64_t lender, std::uint64_t slot) {
  if (slot >= kSlots) return {kInvalidHandle};
  CKPT_TRY(pin(tables_[lender]));
  add(event, {tables_[lender] + slot, std::nullopt, 0});
  return {};
}

void SharedEvents::add_drivers(void* event) { add(event, {}); }

SharedEvents::Event* SharedEvents::find(void* event) {
  const auto entry = events_.find(event);
  return entry != events_.end() ? &entry->second : nullptr;
}

void SharedEvents::remove(void* event) {
  const auto entry = events_.extract(event);
  if (entry.empty()) return;
  if (const auto slot = entry.mapped().own_slot) is_taken_[*slot] = false;
  count_ = events_.size();
}

}  // namespace ckpt::tracker
