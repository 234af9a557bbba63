#include "core/format/hash.h"

#include <fmt/core.h>
#include <xxhash.h>

#include <random>

#include "core/base/file.h"

namespace ckpt {

void hash_with_avx2(const void* data, std::size_t size, std::uint64_t& low, std::uint64_t& high);

Hash hash_of(Bytes bytes) {
  if (__builtin_cpu_supports("avx2")) {
    Hash hash;
    hash_with_avx2(bytes.data(), bytes.size(), hash.low, hash.high);
    return hash;
  }
  const XXH128_hash_t value = XXH3_128bits(bytes.data(), bytes.size());
  return {value.low64, value.high64};
}

std::string to_hex(Hash hash) { return fmt::format("{:016x}{:016x}", hash.high, hash.low); }

std::optional<Hash> parse_hash(std::string_view hex) {
  if (hex.size() != 32 || hex.find_first_not_of("0123456789abcdef") != std::string_view::npos) {
    return std::nullopt;
  }
  return Hash{*leading_number(hex.substr(16), 16), *leading_number(hex.substr(0, 16), 16)};
}

std::string random_id() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

}  // namespace ckpt
