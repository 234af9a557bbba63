#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace ckpt {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

/// Nanoseconds since 1970.
inline std::uint64_t wall_time() {
  return static_cast<std::uint64_t>(
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count());
}

/// "512M", "1.5GiB", "2 gb". K, M, G, T and KiB... are powers of 1024; kB, MB... of 1000.
std::optional<std::uint64_t> parse_size(std::string_view text);
/// "500ms", "30s", "2 min", "1h30m", "7d". A bare number counts seconds.
/// The driver takes its timeouts as 32 bits of milliseconds, hence the usual `longest`.
std::optional<Duration> parse_duration(std::string_view text,
                                       Duration longest = Duration(UINT32_MAX));

/// "1.50 GiB".
std::string format_size(std::uint64_t bytes);

}  // namespace ckpt
