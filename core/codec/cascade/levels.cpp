#include "core/codec/cascade/levels.h"

#include <immintrin.h>

#include <array>
#include <cstring>

#include "core/codec/cascade/layout.h"

// Highway 1.0 has no compress or expand for bytes, which is all that these loops are.
#define CKPT_AVX2 [[gnu::target("avx2,popcnt")]]
#define CKPT_AVX512 [[gnu::target("avx512f,avx512bw,avx512vl,avx512vbmi2,popcnt")]]

namespace ckpt::cascade {
namespace {

using Symbol = std::uint8_t;
constexpr int kIntoL2 = 2;

struct Group {
  std::uint32_t low = 0;
  std::uint32_t high = 0;

  std::uint32_t escapes() const { return low & high; }
};

Group load_group(const std::byte* codes, std::uint32_t at) {
  Group group;
  std::memcpy(&group, codes + at / 4, sizeof group);
  return group;
}

// From which of the symbols at `at` match each of the named ones.
Group store_group(std::byte* codes, std::uint32_t at, std::uint32_t count, std::uint32_t first,
                  std::uint32_t second, std::uint32_t third) {
  const std::uint32_t valid = count - at >= kGroupCodes ? ~0U : (1U << (count - at)) - 1;
  const Group group{~(first | third) & valid, ~(first | second) & valid};
  std::memcpy(codes + at / 4, &group, sizeof group);
  return group;
}

std::uint32_t encode_portable(const Symbol* symbols, std::uint32_t count, const Symbol* named,
                              std::byte* codes, Symbol* escaped) {
  std::uint32_t passed = 0;
  for (std::uint32_t at = 0; at < count; at += kGroupCodes) {
    std::array<std::uint32_t, kLevelSymbols> matches{};
    for (std::uint32_t i = 0; i < kGroupCodes; ++i) {
      for (std::size_t k = 0; k < matches.size(); ++k)
        matches[k] |= symbols[at + i] == named[k] ? 1U << i : 0;
    }
    const Group group = store_group(codes, at, count, matches[0], matches[1], matches[2]);
    for (std::uint32_t rest = group.escapes(); rest != 0; rest &= rest - 1)
      escaped[passed++] = symbols[at + __builtin_ctz(rest)];
  }
  return passed;
}

std::uint32_t decode_portable(const std::byte* codes, std::uint32_t count, const Symbol* named,
                              const Symbol* escaped, Symbol* symbols, const std::byte* ahead) {
  std::uint32_t taken = 0;
  for (std::uint32_t at = 0; at < count; at += kGroupCodes) {
    __builtin_prefetch(ahead + at + at / 2, 0, kIntoL2);
    const Group group = load_group(codes, at);
    for (std::uint32_t i = 0; i < kGroupCodes; ++i) {
      const std::uint32_t code = (group.low >> i & 1U) | (group.high >> i & 1U) << 1U;
      symbols[at + i] = code == kLevelSymbols ? escaped[taken++] : named[code];
    }
  }
  return taken;
}

// For each mask of eight bytes, the shuffle that packs the chosen ones.
constexpr auto kPackings = [] {
  std::array<std::uint64_t, 256> shuffles{};
  for (unsigned mask = 0; mask < shuffles.size(); ++mask) {
    for (std::uint64_t from = 0, to = 0; from < 8; ++from) {
      if ((mask >> from & 1U) != 0) shuffles[mask] |= from << 8 * to++;
    }
  }
  return shuffles;
}();

CKPT_AVX2 __m128i load_eight(const void* from) {
  return _mm_loadl_epi64(static_cast<const __m128i*>(from));
}

CKPT_AVX2 std::uint32_t matching(__m256i symbols, __m256i wanted) {
  return static_cast<std::uint32_t>(_mm256_movemask_epi8(_mm256_cmpeq_epi8(symbols, wanted)));
}

CKPT_AVX2 __m256i each(Symbol symbol) { return _mm256_set1_epi8(static_cast<char>(symbol)); }

CKPT_AVX2 std::uint32_t encode_avx2(const Symbol* symbols, std::uint32_t count, const Symbol* named,
                                    std::byte* codes, Symbol* escaped) {
  const __m256i first = each(named[0]);
  const __m256i second = each(named[1]);
  const __m256i third = each(named[2]);
  Symbol* out = escaped;
  for (std::uint32_t at = 0; at < count; at += kGroupCodes) {
    const __m256i all = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(symbols + at));
    const std::uint32_t escapes = store_group(codes, at, count, matching(all, first),
                                              matching(all, second), matching(all, third))
                                      .escapes();
#pragma GCC unroll 4
    for (std::uint32_t i = 0; i < kGroupCodes; i += 8) {
      const std::uint32_t mask = escapes >> i & 0xffU;
      _mm_storel_epi64(
          reinterpret_cast<__m128i*>(out),
          _mm_shuffle_epi8(load_eight(symbols + at + i), load_eight(&kPackings[mask])));
      out += __builtin_popcount(mask);
    }
  }
  return static_cast<std::uint32_t>(out - escaped);
}

// For each byte that is 0xff, how many such bytes come before it in its half.
CKPT_AVX2 __m256i ranks_in_halves(__m256i chosen) {
  __m256i sums = _mm256_add_epi8(chosen, _mm256_slli_epi64(chosen, 8));
  sums = _mm256_add_epi8(sums, _mm256_slli_epi64(sums, 16));
  sums = _mm256_add_epi8(sums, _mm256_slli_epi64(sums, 32));
  const __m256i carry = _mm256_setr_epi64x(-1, 0x0707070707070707, -1, 0x0707070707070707);
  sums = _mm256_add_epi8(sums, _mm256_shuffle_epi8(sums, carry));
  return _mm256_xor_si256(sums, chosen);
}

// 0xff in the bytes whose bits are set, of the word that starts at byte `start` of `group`.
CKPT_AVX2 __m256i bits_to_bytes(__m256i group, std::int64_t start) {
  constexpr std::int64_t kOnes = 0x0101010101010101;
  const __m256i source = _mm256_setr_epi64x(start * kOnes, (start + 1) * kOnes, (start + 2) * kOnes,
                                            (start + 3) * kOnes);
  const __m256i bit = _mm256_set1_epi64x(static_cast<std::int64_t>(0x8040201008040201));
  return _mm256_cmpeq_epi8(_mm256_and_si256(_mm256_shuffle_epi8(group, source), bit), bit);
}

CKPT_AVX2 std::uint32_t decode_avx2(const std::byte* codes, std::uint32_t count,
                                    const Symbol* named, const Symbol* escaped, Symbol* symbols,
                                    const std::byte* ahead) {
  const __m256i first = each(named[0]);
  const __m256i second = each(named[1]);
  const __m256i third = each(named[2]);
  const Symbol* in = escaped;
#pragma GCC unroll 2
  for (std::size_t at = 0; at < count; at += kGroupCodes) {
    __builtin_prefetch(ahead + at + at / 2, 0, kIntoL2);
    const __m256i group = _mm256_broadcastq_epi64(load_eight(codes + at / 4));
    const __m256i low = bits_to_bytes(group, 0);
    const __m256i high = bits_to_bytes(group, 4);
    const __m256i is_escape = _mm256_and_si256(low, high);
    const auto escapes = static_cast<std::uint32_t>(_mm256_movemask_epi8(is_escape));
    const __m256i passed = _mm256_shuffle_epi8(
        _mm256_loadu2_m128i(
            reinterpret_cast<const __m128i*>(in + __builtin_popcount(escapes << 16U)),
            reinterpret_cast<const __m128i*>(in)),
        ranks_in_halves(is_escape));
    in += __builtin_popcount(escapes);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(symbols + at),
                        _mm256_blendv_epi8(_mm256_blendv_epi8(first, second, low),
                                           _mm256_blendv_epi8(third, passed, low), high));
  }
  return static_cast<std::uint32_t>(in - escaped);
}

CKPT_AVX512 std::uint32_t encode_avx512(const Symbol* symbols, std::uint32_t count,
                                        const Symbol* named, std::byte* codes, Symbol* escaped) {
  const __m256i first = each(named[0]);
  const __m256i second = each(named[1]);
  const __m256i third = each(named[2]);
  Symbol* out = escaped;
  for (std::uint32_t at = 0; at < count; at += kGroupCodes) {
    const __m256i all = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(symbols + at));
    const std::uint32_t escapes = store_group(codes, at, count, matching(all, first),
                                              matching(all, second), matching(all, third))
                                      .escapes();
    // Not the form that stores by itself, which is very slow on Zen 4.
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out),
                        _mm256_mask_compress_epi8(all, escapes, all));
    out += __builtin_popcount(escapes);
  }
  return static_cast<std::uint32_t>(out - escaped);
}

CKPT_AVX512 std::uint32_t decode_avx512(const std::byte* codes, std::uint32_t count,
                                        const Symbol* named, const Symbol* escaped, Symbol* symbols,
                                        const std::byte* ahead) {
  const __m256i first = each(named[0]);
  const __m256i second = each(named[1]);
  const __m256i third = each(named[2]);
  const Symbol* in = escaped;
  for (std::uint32_t at = 0; at < count; at += kGroupCodes) {
    __builtin_prefetch(ahead + at + at / 2, 0, kIntoL2);
    const Group group = load_group(codes, at);
    const __m256i others =
        _mm256_mask_mov_epi8(_mm256_mask_mov_epi8(first, group.low, second), group.high, third);
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(symbols + at),
        _mm256_mask_expand_epi8(others, group.escapes(),
                                _mm256_loadu_si256(reinterpret_cast<const __m256i*>(in))));
    in += __builtin_popcount(group.escapes());
  }
  return static_cast<std::uint32_t>(in - escaped);
}

}  // namespace

const LevelCoder kPortableLevels{encode_portable, decode_portable};
const LevelCoder kAvx2Levels{encode_avx2, decode_avx2};
const LevelCoder kAvx512Levels{encode_avx512, decode_avx512};

}  // namespace ckpt::cascade
