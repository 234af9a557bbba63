#pragma once

#include "core/codec/gpu/device.h"
#include "core/codec/gpu/kernel_calls.h"

// XXH3-128 of one chunk by one block of threads.
//
// XXH3 adds each KiB ("page" here) of input to eight accumulators, and then scrambles them. What a
// page adds does not depend on them, so teams of eight threads sum many pages at once, and only the
// scrambling is serial.
namespace ckpt::gpu::xxh3 {

inline constexpr std::uint32_t kAccumulators = 8;
inline constexpr std::uint32_t kPageBytes = 1024;
inline constexpr std::uint32_t kPagesPerRound = kHashThreads / kAccumulators;
inline constexpr std::uint32_t kRounds = kChunkBytes / kPageBytes / kPagesPerRound;
inline constexpr std::uint32_t kRowBytes = kAccumulators * sizeof(Quad);  // two of XXH3's stripes
inline constexpr std::uint32_t kRows = kPageBytes / kRowBytes;

// Constants of the specification, xxhash_spec.md. Offsets are into the secret, in bytes.
inline constexpr std::uint64_t kPrime32 = 0x9e3779b1;
inline constexpr std::uint64_t kPrime64First = 0x9e3779b185ebca87;
inline constexpr std::uint64_t kPrime64Second = 0xc2b2ae3d27d4eb4f;
inline constexpr std::uint64_t kAvalanchePrime = 0x165667919e3779f9;
inline constexpr std::uint32_t kScrambleOffset = 128;
inline constexpr std::uint32_t kLastStripeOffset = 121;
inline constexpr std::uint32_t kMergeLowOffset = 11;
inline constexpr std::uint32_t kMergeHighOffset = 117;
constexpr std::uint64_t kInitial[kAccumulators] = {
    0xc2b2ae3d,         kPrime64First, kPrime64Second,     0x165667b19e3779f9,
    0x85ebca77c2b2ae63, 0x85ebca77,    0x27d4eb2f165667c5, kPrime32};
constexpr std::uint64_t kSecret[24] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};

struct Shared {
  std::uint64_t sums[2][kPagesPerRound][kAccumulators];  ///< Of this round and the one before.
  std::uint64_t accumulators[kAccumulators];
  std::uint32_t bits_seen;
};

/// Word `index` of the secret, counting from byte kOffset.
template <std::uint32_t kOffset>
CKPT_DEVICE std::uint64_t secret(std::uint32_t index) {
  constexpr std::uint32_t kShift = kOffset % 8 * 8;
  const std::uint64_t* words = kSecret + kOffset / 8 + index;
  if constexpr (kShift == 0) {
    return words[0];
  } else {
    return words[0] >> kShift | words[1] << (64 - kShift);
  }
}

CKPT_DEVICE std::uint64_t product_of_halves(std::uint64_t value) {
  return (value & 0xffffffffU) * (value >> 32U);
}

CKPT_DEVICE std::uint64_t scramble(std::uint64_t accumulator, std::uint64_t key) {
  return (accumulator ^ accumulator >> 47U ^ key) * kPrime32;
}

template <std::uint32_t kOffset>
CKPT_DEVICE std::uint64_t merge(const std::uint64_t* accumulators, std::uint64_t hash) {
  CKPT_UNROLL
  for (std::uint32_t i = 0; i < kAccumulators; i += 2) {
    const __uint128_t product = static_cast<__uint128_t>(accumulators[i] ^ secret<kOffset>(i)) *
                                (accumulators[i + 1] ^ secret<kOffset>(i + 1));
    hash += static_cast<std::uint64_t>(product) ^ static_cast<std::uint64_t>(product >> 64U);
  }
  hash = (hash ^ hash >> 37U) * kAvalanchePrime;
  return hash ^ hash >> 32U;
}

CKPT_DEVICE void store_wide(std::uint64_t address, std::uint64_t value) {
  store_word(address, static_cast<std::uint32_t>(value));
  store_word(address + 4, static_cast<std::uint32_t>(value >> 32U));
}

CKPT_DEVICE void hash(const HashCall& call, Shared& shared) {
  const std::uint32_t thread = thread_index();
  const std::uint32_t page = thread / kAccumulators;
  const std::uint32_t member = thread % kAccumulators;
  // Of each row, this thread takes words `word` and `word + 1` of stripe `stripe`.
  const std::uint32_t stripe = member / 4;
  const std::uint32_t word = member % 4 * 2;

  const std::uint64_t entry = call.chunks + std::uint64_t{block_index()} * 8;
  std::uint64_t source = join(load_word(entry), load_word(entry + 4));
  source += page * kPageBytes + member * std::uint32_t{sizeof(Quad)};

  std::uint64_t keys[2 * kRows];
  CKPT_UNROLL
  for (std::uint32_t i = 0; i < 2 * kRows; ++i) keys[i] = secret<0>(stripe + word + i);
  const std::uint64_t scramble_key = secret<kScrambleOffset>(member);
  std::uint64_t accumulator = kInitial[member];
  std::uint32_t bits_seen = 0;
  if (thread == 0) shared.bits_seen = 0;

  CKPT_NO_UNROLL
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    Quad rows[kRows];
    CKPT_UNROLL
    for (std::uint64_t row = 0; row < kRows; ++row) rows[row] = load_quad(source + row * kRowBytes);
    source += std::uint64_t{kPagesPerRound} * kPageBytes;

    // The serial part of the round before runs while those loads are in flight.
    if (page == 0 && round > 0) {
      for (const auto& sums : shared.sums[(round - 1) % 2]) {
        accumulator = scramble(accumulator + sums[member], scramble_key);
      }
    }

    if (round == kRounds - 1 && page == kPagesPerRound - 1 && stripe == 1) {
      keys[2 * kRows - 2] = secret<kLastStripeOffset>(word);
      keys[2 * kRows - 1] = secret<kLastStripeOffset>(word + 1);
    }
    std::uint64_t even = 0;
    std::uint64_t odd = 0;
    CKPT_UNROLL
    for (std::uint64_t row = 0; row < kRows; ++row) {
      const Quad data = rows[row];
      bits_seen |= data.x | data.y | data.z | data.w;
      even += product_of_halves(join(data.x, data.y) ^ keys[2 * row]) + join(data.z, data.w);
      odd += product_of_halves(join(data.z, data.w) ^ keys[2 * row + 1]) + join(data.x, data.y);
    }
    // The two threads that share these words finish one each.
    const std::uint64_t other = shuffle_wide(stripe == 0 ? odd : even, thread ^ 4U);
    shared.sums[round % 2][page][word + stripe] = (stripe == 0 ? even : odd) + other;
    sync_block();
  }

  if (bits_seen != 0) or_shared(shared.bits_seen, 1);
  if (page == 0) {
    const auto& sums = shared.sums[(kRounds - 1) % 2];
    CKPT_NO_UNROLL
    for (std::uint32_t i = 0; i < kPagesPerRound - 1; ++i) {
      accumulator = scramble(accumulator + sums[i][member], scramble_key);
    }
    shared.accumulators[member] = accumulator + sums[kPagesPerRound - 1][member];
  }
  sync_block();

  if (thread == 0) {
    const std::uint64_t digest = call.digests + block_index() * sizeof(Digest);
    store_wide(digest + offsetof(Digest, low),
               merge<kMergeLowOffset>(shared.accumulators, kChunkBytes * kPrime64First));
    store_wide(digest + offsetof(Digest, high),
               merge<kMergeHighOffset>(shared.accumulators, ~(kChunkBytes * kPrime64Second)));
    store_wide(digest + offsetof(Digest, is_zero), shared.bits_seen == 0 ? 1 : 0);
  }
}

}  // namespace ckpt::gpu::xxh3
