#pragma once

#include <compare>
#include <optional>
#include <string>
#include <string_view>

#include "core/base/bytes.h"

namespace ckpt {

/// An XXH3-128 value with seed 0.
struct Hash {
  std::uint64_t low = 0;
  std::uint64_t high = 0;

  auto operator<=>(const Hash&) const = default;
};

Hash hash_of(Bytes bytes);

/// 32 lower-case digits, as `xxhsum -H2` prints them.
std::string to_hex(Hash hash);
std::optional<Hash> parse_hash(std::string_view hex);

/// 16 random lower-case hex digits, to name snapshots and their files.
std::string random_id();

}  // namespace ckpt
