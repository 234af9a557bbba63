#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <type_traits>

namespace ckpt {

static_assert(std::endian::native == std::endian::little, "stored structs are little-endian");

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline constexpr std::uint64_t kKiB = 1024;
inline constexpr std::uint64_t kMiB = 1024 * kKiB;
inline constexpr std::uint64_t kGiB = 1024 * kMiB;

constexpr std::uint64_t round_down(std::uint64_t value, std::uint64_t unit) {
  return value / unit * unit;
}
constexpr std::uint64_t round_up(std::uint64_t value, std::uint64_t unit) {
  return round_down(value + unit - 1, unit);
}
constexpr std::uint64_t minus_or_zero(std::uint64_t value, std::uint64_t amount) {
  return value > amount ? value - amount : 0;
}

inline Bytes text_bytes(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view text_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

template <typename T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

/// The T at the start of `bytes`, which must be long enough and need not be aligned.
template <typename T>
T load(Bytes bytes) {
  static_assert(std::is_trivially_copyable_v<T>);
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

template <typename T>
void store(MutableBytes bytes, const T& value) {
  std::memcpy(bytes.data(), &value, sizeof value);
}

inline bool is_zero(Bytes bytes) {
  // Comparing the range with itself, shifted, runs on libc's vector code and stops early.
  constexpr std::size_t kShift = 64;
  for (std::size_t i = 0; i < bytes.size() && i < kShift; ++i) {
    if (bytes[i] != std::byte{0}) return false;
  }
  return bytes.size() <= kShift ||
         std::memcmp(bytes.data(), bytes.data() + kShift, bytes.size() - kShift) == 0;
}

}  // namespace ckpt
