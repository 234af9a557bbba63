#include "core/agent/copy_kernel.h"

#include <cpuid.h>
#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>

namespace ckpt::agent {
namespace {

constexpr std::size_t kLine = 64;
// Eviction follows the copy a page behind.
constexpr std::size_t kStepBytes = 4096;

// These take whole lines, and a line-aligned destination.
[[gnu::target("avx512f")]] void copy_avx512(std::byte* to, const std::byte* from,
                                            std::size_t size) {
  for (std::size_t at = 0; at < size; at += sizeof(__m512i)) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

[[gnu::target("avx")]] void copy_avx(std::byte* to, const std::byte* from, std::size_t size) {
  for (std::size_t at = 0; at < size; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
  }
}

void copy_sse2(std::byte* to, const std::byte* from, std::size_t size) {
  for (std::size_t at = 0; at < size; at += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
}

[[gnu::target("clflushopt")]] void evict(const std::byte* from, std::size_t size) {
  for (std::size_t at = 0; at < size; at += kLine)
    _mm_clflushopt(const_cast<std::byte*>(from + at));
}

bool has_clflushopt() {
  // Cached, because CPUID traps in a virtual machine.
  static std::atomic<int> known = -1;
  if (known < 0) {
    unsigned features = 0;
    unsigned other = 0;
    known = __get_cpuid_count(7, 0, &other, &features, &other, &other) != 0 &&
                    (features & bit_CLFLUSHOPT) != 0
                ? 1
                : 0;
  }
  return known == 1;
}

}  // namespace

void stream_copy(std::byte* to, const std::byte* from, std::size_t size, bool evict_source) {
  const auto copy_lines = __builtin_cpu_supports("avx512f") ? copy_avx512
                          : __builtin_cpu_supports("avx")   ? copy_avx
                                                            : copy_sse2;
  evict_source = evict_source && has_clflushopt();
  std::size_t at = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % kLine);
  std::memcpy(to, from, at);
  while (size - at >= kLine) {
    const std::size_t step = std::min(kStepBytes, (size - at) / kLine * kLine);
    copy_lines(to + at, from + at, step);
    if (evict_source) evict(from + at, step);
    at += step;
  }
  std::memcpy(to + at, from + at, size - at);
  _mm_sfence();
}

}  // namespace ckpt::agent
