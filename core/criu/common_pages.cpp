#include "core/criu/common_pages.h"

#include <fcntl.h>

#include "core/criu/address_space.h"
#include "core/criu/page_frames.h"

namespace ckpt {
namespace {

using namespace page_frames;

constexpr std::size_t kOriginalsPerWindowMax = 8;
// Each takes an entry in the index.
constexpr std::size_t kDifferencesMax = kExtentsMax / 8;

PageSet equal_frames(const Entries& one, const Entries& other) {
  PageSet equal;
  for (std::size_t i = 0; i < one.size(); ++i) equal[i] = one[i] != 0 && one[i] == other[i];
  return equal;
}

std::vector<AddressRange> offsets_outside(const PageSet& equal, const PageSet& pages) {
  std::vector<AddressRange> ranges;
  std::uint64_t offset = 0;
  for (std::size_t i = 0; i < pages.size(); ++i) {
    if (!pages[i]) continue;
    if (!equal[i]) criu_image::extend(ranges, {offset, offset + kPageBytes});
    offset += kPageBytes;
  }
  return ranges;
}

}  // namespace

Entries CommonPages::shared_frames(pid_t pid, std::uint64_t address) {
  Entries frames{};
  if (!read_entries(try_open(proc_path(pid, "pagemap"), O_RDONLY).get(), address, frames))
    return {};
  for (std::uint64_t& entry : frames)
    entry = (entry & (kPresent | kOfFile | kExclusive)) == kPresent ? entry & kFrame : 0;
  return frames;
}

CommonPages::Match CommonPages::find(pid_t pid, const PageWindow& window,
                                     const SharedFrames& frames_of) {
  const std::lock_guard lock(mutex_);
  const Entries frames = frames_of(pid, window.address);
  const std::size_t shared = (equal_frames(frames, frames) & window.pages).count();
  if (shared == 0) return {};

  Original* best = nullptr;
  PageSet most;
  const auto [first, last] = originals_.equal_range(window.address);
  for (auto other = first; other != last; ++other) {
    if (other->second.pages != window.pages) continue;
    const PageSet equal =
        equal_frames(frames, frames_of(other->second.pid, window.address)) & window.pages;
    if (equal.count() <= most.count()) continue;
    best = &other->second;
    most = equal;
  }
  // If it shares much with others than that one, it is the better original for those.
  const bool has_room = originals_.count(window.address) < kOriginalsPerWindowMax;
  if (has_room && (best == nullptr || shared - most.count() > window.pages.count() / 8)) {
    const auto added = originals_.emplace(window.address, Original{pid, window.pages});
    return {&added->second, true};
  }
  std::vector<AddressRange> differences = offsets_outside(most, window.pages);
  // A record's header can take a page.
  if (best == nullptr || differences.size() > most.count() ||
      differences_ + differences.size() > kDifferencesMax)
    return {};
  differences_ += differences.size();
  return {best, false, std::move(differences)};
}

}  // namespace ckpt
