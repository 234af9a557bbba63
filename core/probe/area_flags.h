#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <string_view>

#include "core/probe/diversion.h"
#include "core/probe/report.h"

// CRIU drops two flags of an area, which only /proc/PID/smaps shows. Reading that file walks the
// page tables, so ckpt does so only if such a flag has passed by as CRIU read it.
namespace ckpt::probe {

inline int area_flags_hint = -1;

inline ssize_t read_and_watch_flags(int fd, void* buffer, std::size_t size) {
  const ssize_t count = ::read(fd, buffer, size);
  static std::uint32_t last_four = 0;
  // " sl " and " lf "
  constexpr std::uint32_t kSealed = 0x20736c20;
  constexpr std::uint32_t kLockedOnFault = 0x206c6620;
  for (const char next : std::string_view(static_cast<char*>(buffer), std::max(count, 0L))) {
    last_four = last_four << 8U | static_cast<unsigned char>(next);
    if ((last_four == kSealed || last_four == kLockedOnFault) &&
        ::ftruncate(area_flags_hint, 1) != 0)
      return -1;
  }
  return count;
}

/// Where CRIU cannot be watched, the hint is always given.
inline bool watch_area_flags() {
  area_flags_hint = ::open(kAreaFlagsHintName, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  return area_flags_hint >= 0 && (divert("read", reinterpret_cast<void*>(read_and_watch_flags)) ||
                                  ::ftruncate(area_flags_hint, 1) == 0);
}

}  // namespace ckpt::probe
