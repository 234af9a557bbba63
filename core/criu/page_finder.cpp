#include "core/criu/page_finder.h"

#include <sys/ioctl.h>

#include <algorithm>

#include "core/criu/page_frames.h"
#include "core/os/page_scan.h"

namespace ckpt {
namespace {

// They stay in the core's cache.
constexpr std::uint64_t kEntriesPerRead = 16'384;

}  // namespace

std::optional<std::uint64_t> PageFinder::first_in(std::uint64_t begin, std::uint64_t end) {
  if (begin >= end) return std::nullopt;
  if (method_ == Method::kScan) {
    constexpr std::uint64_t kHasPage = page_scan::kIsPresent | page_scan::kIsSwapped;
    page_scan::Region found;
    page_scan::Arguments scan{.begin = begin,
                              .end = end,
                              .regions = &found,
                              .regions_max = 1,
                              .pages_max = 1,
                              .any_of = kHasPage,
                              .reported = kHasPage};
    const int count = ::ioctl(pagemap_, page_scan::kRequest, &scan);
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
