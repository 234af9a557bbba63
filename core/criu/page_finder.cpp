#include "core/criu/page_finder.h"

#include <sys/ioctl.h>

#include <algorithm>

#include "core/criu/page_frames.h"

namespace ckpt {
namespace {

// The kernel's pm_scan_arg and page_region, which the headers of older systems lack.
struct PageScan {
  static constexpr std::uint64_t kIsPresent = 1U << 3U;
  static constexpr std::uint64_t kIsSwapped = 1U << 4U;

  struct Found {
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::uint64_t categories = 0;
  };

  std::uint64_t size = sizeof(PageScan);
  std::uint64_t flags = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t walk_end = 0;
  Found* found = nullptr;
  std::uint64_t found_max = 1;
  std::uint64_t pages_max = 1;
  std::uint64_t inverted = 0;
  std::uint64_t all_of = 0;
  std::uint64_t any_of = kIsPresent | kIsSwapped;
  std::uint64_t reported = kIsPresent | kIsSwapped;
};
constexpr unsigned long kPagemapScan = _IOWR('f', 16, PageScan);

// They stay in the core's cache.
constexpr std::uint64_t kEntriesPerRead = 16'384;

}  // namespace

std::optional<std::uint64_t> PageFinder::first_in(std::uint64_t begin, std::uint64_t end) {
  if (begin >= end) return std::nullopt;
  if (method_ == Method::kScan) {
    PageScan::Found found;
    PageScan scan{.begin = begin, .end = end, .found = &found};
    const int count = ::ioctl(pagemap_, kPagemapScan, &scan);
    if (count >= 0) return count > 0 ? std::optional(found.begin) : std::nullopt;
    method_ = Method::kRead;
  }
  return read_for_first_in(begin, end);
}

std::optional<std::uint64_t> PageFinder::read_for_first_in(std::uint64_t begin, std::uint64_t end) {
  for (std::uint64_t at = begin; at < end;) {
    if (at < entries_from_ || at >= entries_from_ + entries_.size() * kPageBytes) {
      cancellation_.throw_if_requested();
      entries_from_ = at;
      entries_.resize(std::min(kEntriesPerRead, (end - at) / kPageBytes));
      if (!page_frames::read_entries(pagemap_, at, entries_)) {
        entries_.clear();
        return std::nullopt;
      }
    }
    const auto rest = std::span(entries_).subspan((at - entries_from_) / kPageBytes);
    const auto page = std::ranges::find_if(rest, [](std::uint64_t entry) {
      return (entry & (page_frames::kPresent | page_frames::kSwapped)) != 0;
    });
    at += static_cast<std::uint64_t>(page - rest.begin()) * kPageBytes;
    if (page != rest.end() && at < end) return at;
  }
  return std::nullopt;
}

}  // namespace ckpt
