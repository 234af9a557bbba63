#pragma once

#include <sys/ioctl.h>

#include <cstdint>

// The PAGEMAP_SCAN request of /proc/PID/pagemap, from Linux 6.7, which older headers lack.
namespace ckpt::page_scan {

inline constexpr std::uint64_t kIsFile = 1U << 2U;
inline constexpr std::uint64_t kIsPresent = 1U << 3U;
inline constexpr std::uint64_t kIsSwapped = 1U << 4U;
inline constexpr std::uint64_t kIsZeroPage = 1U << 5U;
inline constexpr std::uint64_t kIsGuard = 1U << 8U;  ///< From Linux 6.15.

struct Region {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t categories = 0;
};

struct Arguments {
  std::uint64_t size = sizeof(Arguments);
  std::uint64_t flags = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
  std::uint64_t reached = 0;  ///< Where the kernel stopped.
  Region* regions = nullptr;
  std::uint64_t regions_max = 0;
  std::uint64_t pages_max = 0;
  std::uint64_t inverted = 0;
  std::uint64_t all_of = 0;
  std::uint64_t any_of = 0;
  std::uint64_t reported = 0;
};

inline constexpr unsigned long kRequest = _IOWR('f', 16, Arguments);

}  // namespace ckpt::page_scan
