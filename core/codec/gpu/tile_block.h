#pragma once

#include "core/codec/gpu/device.h"
#include "core/codec/gpu/kernel_calls.h"

// What the cascade's kernels have in common. A block of threads takes one tile, and each of its
// threads one group of the tile's elements.
namespace ckpt::gpu::tile {

using namespace cascade;  // NOLINT(google-build-using-namespace)

inline constexpr std::uint32_t kWarps = kTileThreads / kWarpLanes;
inline constexpr std::uint32_t kTileWords = kTileBytes / 4;
inline constexpr std::uint32_t kPlanesStart = sizeof(TileHeader);
inline constexpr std::uint32_t kTileQuads = kTileBytes / sizeof(Quad);

/// A tile as it is stored, in shared memory. Indexes wrap, so damaged data cannot lead outside.
union Staged {
  CKPT_DEVICE std::uint8_t& byte(std::uint32_t at) { return bytes[at % kTileBytes]; }
  CKPT_DEVICE std::uint32_t& word(std::uint32_t index) { return words[index % kTileWords]; }

  Quad quads[kTileQuads];
  std::uint32_t words[kTileWords];
  std::uint8_t bytes[kTileBytes];
  TileHeader header;
};

struct Scan {
  std::uint32_t warp_sums[kWarps];
};

/// The sum of `value` over the threads before this one. Every thread of the block must call it.
CKPT_DEVICE std::uint32_t sum_before(std::uint32_t value, Scan& scan) {
  const std::uint32_t lane = thread_index() % kWarpLanes;
  const std::uint32_t warp = thread_index() / kWarpLanes;
  std::uint32_t sum = value;
  for (std::uint32_t step = 1; step < kWarpLanes; step *= 2) {
    const std::uint32_t other = shuffle(sum, lane - step);
    if (lane >= step) sum += other;
  }
  sync_block();
  if (lane == kWarpLanes - 1) scan.warp_sums[warp] = sum;
  sync_block();
  CKPT_NO_UNROLL
  for (std::uint32_t i = 0; i < warp; ++i) sum += scan.warp_sums[i];
  return sum - value;
}

/// Calls `use(i)` for each of `quads` at `host`, so that a warp takes whole PCIe packets.
template <typename Use>
CKPT_DEVICE void for_each_quad(std::uint64_t host, std::uint32_t quads, Use use) {
  const auto skew = static_cast<std::uint32_t>(host % 256 / sizeof(Quad));
  CKPT_NO_UNROLL
  for (std::uint32_t i = thread_index(); i < quads + skew; i += kTileThreads) {
    if (i >= skew) use(i - skew);
  }
}

CKPT_DEVICE void copy_tile(std::uint64_t to, std::uint64_t from, std::uint64_t host) {
  for_each_quad(host, kTileQuads, [&](std::uint32_t i) {
    store_quad(to + i * sizeof(Quad), load_quad(from + i * sizeof(Quad)));
  });
}

/// Calls `use(i, element)` for this thread's elements, each rotated left by one bit.
template <std::uint32_t kWidth, typename Use>
CKPT_DEVICE void for_each_element(std::uint64_t tile, Use use) {
  constexpr std::uint32_t kPerQuad = sizeof(Quad) / kWidth;
  if (thread_index() * kGroupCodes * kWidth >= kTileBytes) return;
  CKPT_NO_UNROLL
  for (std::uint32_t first = 0; first < kGroupCodes; first += kPerQuad) {
    const Quad quad =
        load_quad(tile + std::uint64_t{thread_index() * kGroupCodes + first} * kWidth);
    const std::uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
    CKPT_UNROLL
    for (std::uint32_t i = 0; i < kPerQuad; ++i) {
      constexpr std::uint32_t kMask = kWidth == 4 ? ~0U : 0xffffU;
      const std::uint32_t element = words[i * kWidth / 4] >> (i * kWidth % 4 * 8) & kMask;
      use(first + i, (element << 1U | element >> (8 * kWidth - 1)) & kMask);
    }
  }
}

/// Each symbol's place among those of `header`, or kSymbols. Ends with a barrier.
CKPT_DEVICE void fill_ranks(const TileHeader& header, std::uint8_t* ranks) {
  if (thread_index() < 256) {
    const std::uint32_t symbol = thread_index() >> (header.kind == Kind::kFp16 ? kSpareBits : 0);
    std::uint8_t rank = kSymbols;
    CKPT_NO_UNROLL
    for (std::uint8_t i = 0; i < kSymbols; ++i) rank = header.symbols[i] == symbol ? i : rank;
    ranks[thread_index()] = rank;
  }
  sync_block();
}

}  // namespace ckpt::gpu::tile
