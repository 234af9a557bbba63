// Allocating and freeing managed memory, and what a pointer to it says of itself.

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/tracker/hooks/hooks.h"
#include "core/tracker/memory/spare_ram.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks::managed {
namespace {

using Range = ManagedMemory::Range;

// Which allocations the job's owner lets the tracker take.
enum class Scope { kUnread, kNone, kAttachedToHost, kAll };

Scope read_scope() {
  const char* text = std::getenv("CKPT_MANAGED");
  std::string_view word = text != nullptr ? text : "";
  constexpr std::string_view kBlanks = " \t\r\n";
  word.remove_prefix(std::min(word.find_first_not_of(kBlanks), word.size()));
  word = word.substr(0, word.find_last_not_of(kBlanks) + 1);
  if (word.empty() || word == "host") return Scope::kAttachedToHost;
  if (word == "all") return Scope::kAll;
  if (word != "none") {
    static_cast<void>(::dprintf(STDERR_FILENO,
                                "ckpt: CKPT_MANAGED must be host, all or none. Process %d takes "
                                "it for none, and cannot be saved while it has managed memory.\n",
                                ::getpid()));
  }
  return Scope::kNone;
}

// Gives `range` pinned memory, or says why not.
std::optional<Obstacle> try_to_pin(Range& range, unsigned flags) {
  static constinit Scope scope = Scope::kUnread;
  std::unique_lock lock(tracker().mutex);
  if (scope == Scope::kUnread) scope = read_scope();
  const bool takes_all = scope == Scope::kAll;
  if (!takes_all && (scope == Scope::kNone || flags != kAttachHost))
    return Obstacle::kManagedLeftAlone;
  if (tracker().managed.is_full()) return Obstacle::kManagedTooOften;
  const std::uint64_t taken = tracker().managed.pinned_bytes();
  lock.unlock();
  // The driver's own might have stayed on the GPU, so the job may not have planned for this RAM.
  const std::uint64_t most = (spare_ram_bytes() + taken) / 8 * (takes_all ? 7 : 4);
  if (range.bytes > most || taken > most - range.bytes) return Obstacle::kManagedWithoutRam;
  if (!ManagedMemory::pin(range)) return Obstacle::kManagedUnpinned;
  return std::nullopt;
}

// The thread's context, if the tracker will hear of its end. Otherwise null.
void* watched_context() {
  void* context = nullptr;
  driver().current_context(&context).ignore();
  const std::lock_guard lock(tracker().mutex);
  return tracker().gpus.current() || tracker().gpus.is_other_context(context) ? context : nullptr;
}

struct Extent {
  Address address;
  std::uint64_t bytes;
};

std::optional<Extent> extent_at(Address address) {
  const std::lock_guard lock(tracker().mutex);
  const Range* range = tracker().managed.find(address);
  if (range == nullptr) return std::nullopt;
  return Extent{range->address, range->bytes};
}

// The driver has already answered for pinned memory. It alone knows how wide its booleans are.
void correct_attribute(const Extent& extent, int attribute, void* value) {
  const auto put = [value](auto answer) { std::memcpy(value, &answer, sizeof answer); };
  if (attribute == kMemoryTypeAttribute) put(kDeviceMemory);
  if (attribute == kIsManagedAttribute) put(true);
  if (attribute == kRangeStartAttribute) put(extent.address);
  if (attribute == kRangeSizeAttribute) put(extent.bytes);
}

int free_pinned(Address address) {
  if (const int code = refusal_during_capture()) return code;
  std::unique_lock lock(tracker().mutex);
  const Range* range = tracker().managed.find(address);
  if (range == nullptr || range->address != address) return kInvalidValue;
  tracker().managed.doom(address);
  lock.unlock();
  return tracker().free_doomed();
}

int free_any(Call& call, int (*free_other)(Call&)) {
  const auto address = call.argument<Address>(0);
  if (extent_at(address)) return free_pinned(address);
  // The driver's is forgotten first, since another thread may get its address once it is free.
  std::unique_lock lock(tracker().mutex);
  std::optional<Range> range = tracker().managed.take_drivers(address);
  lock.unlock();
  const int code = free_other(call);
  if (code == 0 || !range) return code;
  lock.lock();
  tracker().managed.add(std::move(*range));
  return code;
}

}  // namespace

int allocate(Call& call) {
  auto* address = call.argument<Address*>(0);
  const auto flags = call.argument<unsigned>(2);
  Range range{.bytes = call.argument<std::uint64_t>(1), .context = watched_context()};
  if (address == nullptr || range.bytes == 0 || range.context == nullptr ||
      (flags != kAttachGlobal && flags != kAttachHost)) {
    return call.forward();
  }
  if (const int code = refusal_during_capture()) return code;
  range.obstacle = try_to_pin(range, flags);
  if (range.obstacle) {
    if (const int code = call.forward()) return code;
    range.address = *address;
  }
  *address = range.address;
  const std::lock_guard lock(tracker().mutex);
  tracker().managed.add(std::move(range));
  return 0;
}

int free(Call& call) { return free_any(call, hooks::free); }
int free_later(Call& call) { return free_any(call, hooks::free_later); }

int unpin(Call& call) {
  return extent_at(call.argument<Address>(0)) ? kInvalidValue : call.forward();
}

int address_range(Call& call) {
  const std::optional<Extent> extent = extent_at(call.argument<Address>(2));
  if (!extent) return hooks::address_range(call);
  if (auto* start = call.argument<Address*>(0)) *start = extent->address;
  if (auto* size = call.argument<std::size_t*>(1)) *size = extent->bytes;
  return 0;
}

int get_pointer_attribute(Call& call) {
  const std::optional<Extent> extent = extent_at(call.argument<Address>(2));
  if (!extent) return hooks::get_pointer_attribute(call);
  const int code = call.forward();
  if (code == 0) correct_attribute(*extent, call.argument<int>(1), call.argument<void*>(0));
  return code;
}

int get_pointer_attributes(Call& call) {
  const std::optional<Extent> extent = extent_at(call.argument<Address>(3));
  if (!extent) return hooks::get_pointer_attributes(call);
  const int code = call.forward();
  for (unsigned i = 0; code == 0 && i < call.argument<unsigned>(0); ++i)
    correct_attribute(*extent, call.argument<const int*>(1)[i], call.argument<void**>(2)[i]);
  return code;
}

int attach(Call& call) {
  const auto address = call.argument<Address>(1);
  const std::optional<Extent> extent = extent_at(address);
  if (!extent) return call.forward();
  const auto bytes = call.argument<std::size_t>(2);
  const auto flags = call.argument<unsigned>(3);
  const bool is_whole = address == extent->address && (bytes == 0 || bytes == extent->bytes);
  const bool is_known = flags == kAttachGlobal || flags == kAttachHost || flags == kAttachSingle;
  return is_whole && is_known ? 0 : kInvalidValue;
}

}  // namespace ckpt::tracker::hooks::managed
