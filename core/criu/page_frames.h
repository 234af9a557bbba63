#pragma once

#include <unistd.h>

#include <array>

#include "core/criu/pages.h"

// What /proc/PID/pagemap says of each page.
namespace ckpt::page_frames {

inline constexpr std::uint64_t kPresent = std::uint64_t{1} << 63U;
inline constexpr std::uint64_t kSwapped = std::uint64_t{1} << 62U;
inline constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61U;
inline constexpr std::uint64_t kExclusive = std::uint64_t{1} << 56U;
/// Where it is in RAM. That reads as 0 without CAP_SYS_ADMIN over the whole host.
inline constexpr std::uint64_t kFrame = (std::uint64_t{1} << 55U) - 1;

using Entries = std::array<std::uint64_t, kPageWindowBytes / kPageBytes>;

/// Fills `entries` for the pages from `address` on. False if the process has gone.
inline bool read_entries(int pagemap, std::uint64_t address, std::span<std::uint64_t> entries) {
  return ::pread(pagemap, entries.data(), entries.size_bytes(),
                 static_cast<off_t>(address / kPageBytes * sizeof entries[0])) ==
         static_cast<ssize_t>(entries.size_bytes());
}

}  // namespace ckpt::page_frames
