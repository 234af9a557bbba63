// Advice and prefetches for managed memory. The tracker's never moves, so they are only checked and
// noted, for the job to read back.

#include <sched.h>

#include <algorithm>

#include "core/tracker/hooks/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks::managed {
namespace {

enum AdviceKind : int {
  kSetReadMostly = 1,
  kUnsetReadMostly,
  kSetPreferred,
  kUnsetPreferred,
  kSetAccessedBy,
  kUnsetAccessedBy,
};

// Some bytes of an allocation that the tracker has taken. It holds the tracker's mutex.
class Pages {
 public:
  Pages(Address address, std::uint64_t bytes)
      : range_(tracker().managed.find(address)),
        begin_(range_ != nullptr ? address - range_->address : 0),
        bytes_(bytes) {}

  static bool are_taken(Address address) { return Pages(address, 0).range_ != nullptr; }

  template <typename Edit>
  int change(Edit edit) {
    if (!are_valid()) return kInvalidValue;
    range_->advice.change(begin_, begin_ + bytes_, edit);
    return 0;
  }

  int report(int attribute, int* answer, std::size_t size) const {
    if (!are_valid() || answer == nullptr || size % sizeof(int) != 0) return kInvalidValue;
    const Advice advice = range_->advice.common_to(begin_, begin_ + bytes_);
    return advice.report(attribute, {answer, size / sizeof(int)}) ? 0 : kInvalidValue;
  }

 private:
  bool are_valid() const {
    return range_ != nullptr && bytes_ > 0 &&
           bytes_ <= round_up(range_->bytes, AdviceMap::kPageBytes) - begin_;
  }

  const std::lock_guard<std::mutex> lock_{tracker().mutex};
  ManagedMemory::Range* const range_;
  const std::uint64_t begin_;
  const std::uint64_t bytes_;
};

// Checks `place`, and gives it the one form in which it is kept.
int normalize(Location& place) {
  int gpus = 0;
  unsigned node = 0;
  switch (place.type) {
    case Location::kGpu:
      driver().gpu_count(&gpus).ignore();
      return place.id >= 0 && place.id < std::min<int>(gpus, kGpusMax) ? 0 : kInvalidDevice;
    case Location::kHost:
      place.id = Location::kCpuNumber;
      return 0;
    case Location::kHostNode:
      return place.id >= 0 ? 0 : kInvalidValue;
    case Location::kThreadsNode:
      ::getcpu(nullptr, &node);
      place = {Location::kHostNode, static_cast<int>(node)};
      return 0;
    default:
      return kInvalidValue;
  }
}

int note_advice(const Call& call, Location place) {
  if (!Pages::are_taken(call.argument<Address>(0))) return call.forward();
  const auto kind = call.argument<int>(2);
  if (kind < kSetReadMostly || kind > kUnsetAccessedBy) return kInvalidValue;
  const bool is_access = kind == kSetAccessedBy || kind == kUnsetAccessedBy;
  if (const int code = is_access || kind == kSetPreferred ? normalize(place) : 0) return code;
  if (is_access && place.type == Location::kHostNode) return kInvalidValue;
  return Pages(call.argument<Address>(0), call.argument<std::size_t>(1))
      .change([&](Advice& advice) {
        if (kind == kSetReadMostly) advice.is_read_mostly = true;
        if (kind == kUnsetReadMostly) advice.is_read_mostly = false;
        if (kind == kSetPreferred) advice.preferred = place;
        if (kind == kUnsetPreferred) advice.preferred = {};
        if (kind == kSetAccessedBy) advice.accessed_by |= Advice::bit_of(place.number());
        if (kind == kUnsetAccessedBy) advice.accessed_by &= ~Advice::bit_of(place.number());
      });
}

int note_prefetch(Address address, std::size_t bytes, Location place) {
  if (const int code = normalize(place)) return code;
  return Pages(address, bytes).change([&](Advice& advice) { advice.prefetched = place; });
}

int prefetch_to(const Call& call, Location place) {
  const auto address = call.argument<Address>(0);
  if (!Pages::are_taken(address)) return call.forward();
  return note_prefetch(address, call.argument<std::size_t>(1), place);
}

// The driver would reject a batch with any such range. All of it is a hint, so the rest is dropped.
bool has_taken_range(const Call& batch) {
  const auto* addresses = batch.argument<const Address*>(0);
  return addresses != nullptr &&
         std::any_of(addresses, addresses + batch.argument<std::size_t>(2), Pages::are_taken);
}

}  // namespace

int advise(Call& call) { return note_advice(call, Location::of_number(call.argument<int>(3))); }
int advise_v2(Call& call) { return note_advice(call, call.argument<Location>(3)); }
int prefetch(Call& call) { return prefetch_to(call, Location::of_number(call.argument<int>(2))); }
int prefetch_v2(Call& call) { return prefetch_to(call, call.argument<Location>(2)); }

int prefetch_batch(Call& call) {
  if (!has_taken_range(call)) return call.forward();
  const auto* addresses = call.argument<const Address*>(0);
  const auto* sizes = call.argument<const std::size_t*>(1);
  const auto* places = call.argument<const Location*>(3);
  const auto* firsts = call.argument<const std::size_t*>(4);
  const auto place_count = call.argument<std::size_t>(5);
  if (sizes == nullptr || places == nullptr || firsts == nullptr || place_count == 0)
    return kInvalidValue;
  for (std::size_t i = 0, place = 0; i < call.argument<std::size_t>(2); ++i) {
    if (place + 1 < place_count && firsts[place + 1] == i) ++place;
    if (!Pages::are_taken(addresses[i])) continue;
    if (const int code = note_prefetch(addresses[i], sizes[i], places[place])) return code;
  }
  return 0;
}

int discard_batch(Call& call) { return has_taken_range(call) ? 0 : call.forward(); }

int get_range_attribute(Call& call) {
  const auto address = call.argument<Address>(3);
  if (!Pages::are_taken(address)) return call.forward();
  return Pages(address, call.argument<std::size_t>(4))
      .report(call.argument<int>(2), call.argument<int*>(0), call.argument<std::size_t>(1));
}

int get_range_attributes(Call& call) {
  const auto address = call.argument<Address>(4);
  if (!Pages::are_taken(address)) return call.forward();
  const auto* answers = call.argument<int* const*>(0);
  const auto* sizes = call.argument<const std::size_t*>(1);
  const auto* attributes = call.argument<const int*>(2);
  if (answers == nullptr || sizes == nullptr || attributes == nullptr) return kInvalidValue;
  const Pages pages(address, call.argument<std::size_t>(5));
  for (std::size_t i = 0; i < call.argument<std::size_t>(3); ++i) {
    if (const int code = pages.report(attributes[i], answers[i], sizes[i])) return code;
  }
  return 0;
}

}  // namespace ckpt::tracker::hooks::managed
