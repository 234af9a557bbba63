#pragma once

#include <sys/ioctl.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <span>

#include "core/os/page_scan.h"
#include "core/probe/borrowed_thread.h"
#include "core/probe/fork_protocol.h"

// CRIU asks the kernel which pages a process has, and dumps those. Here it gets the answer that
// some ranges are empty.
namespace ckpt::probe {

/// CRIU ends with its dump, so these are never freed.
struct HiddenPages {
  pid_t pid = 0;
  std::span<const Range> ranges;
  const HiddenPages* next = nullptr;
};
inline const HiddenPages* hidden_pages = nullptr;

inline std::span<const Range> ranges_hidden_in(int pagemap) {
  std::array<char, 64> link{};
  std::array<char, PATH_MAX> target{};
  std::snprintf(link.data(), link.size(), "/proc/self/fd/%d", pagemap);
  if (::readlink(link.data(), target.data(), target.size() - 1) < 0) return {};
  if (char* name = std::strrchr(target.data(), '/')) *name = '\0';
  const char* directory = std::strrchr(target.data(), '/');
  const long pid = directory != nullptr ? std::strtol(directory + 1, nullptr, 10) : 0;
  for (const HiddenPages* one = hidden_pages; one != nullptr; one = one->next) {
    if (one->pid == pid) return one->ranges;
  }
  return {};
}

/// A scan may end early, and CRIU then asks again from there.
inline int ioctl_with_pages_hidden(int fd, unsigned long request, void* argument) {
  if (request != page_scan::kRequest || hidden_pages == nullptr)
    return ::ioctl(fd, request, argument);
  auto& scan = *static_cast<page_scan::Arguments*>(argument);
  const std::span<const Range> ranges = ranges_hidden_in(fd);
  const auto next =
      std::ranges::partition_point(ranges, [&](const Range& one) { return one.end <= scan.begin; });
  if (next == ranges.end()) return ::ioctl(fd, request, argument);
  if (next->begin <= scan.begin) {
    scan.reached = std::min(scan.end, next->end);
    return 0;
  }
  page_scan::Arguments shorter = scan;
  shorter.end = std::min(scan.end, next->begin);
  const int found = ::ioctl(fd, request, &shorter);
  scan.reached = shorter.reached;
  return found;
}

}  // namespace ckpt::probe
