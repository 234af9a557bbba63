// Built with -mavx2: distributions build xxHash for SSE2, which runs at half the speed.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstdint>

namespace ckpt {

void hash_with_avx2(const void* data, std::size_t size, std::uint64_t& low, std::uint64_t& high) {
  const XXH128_hash_t value = XXH3_128bits(data, size);
  low = value.low64;
  high = value.high64;
}

}  // namespace ckpt
