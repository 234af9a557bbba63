#pragma once

#include "core/codec/gpu/tile_block.h"

// Reads a tile of a payload into shared memory, and writes its elements to the chunk.
namespace ckpt::gpu::tile {

struct DecodeShared {
  Staged staged;
  Scan scan;
  std::uint32_t table[kChunkTiles / 2];
};

/// The low or the high bits of 32 codes from code `at` on, of the level at byte `section`.
CKPT_DEVICE std::uint32_t get_bits(Staged& staged, std::uint32_t section, std::uint32_t at,
                                   std::uint32_t half) {
  const std::uint32_t index = section / 4 + at / kGroupCodes * 2 + half;
  return static_cast<std::uint32_t>(join(staged.word(index), staged.word(index + 2)) >>
                                    at % kGroupCodes);
}

template <std::uint32_t kWidth>
CKPT_DEVICE void expand(std::uint64_t tile, DecodeShared& shared) {
  constexpr std::uint32_t kElements = kTileBytes / kWidth;
  constexpr std::uint32_t kPerQuad = sizeof(Quad) / kWidth;
  Staged& staged = shared.staged;
  const Sections sections = sections_of(staged.header);
  const bool is_narrow = staged.header.kind == Kind::kFp16;
  const std::uint32_t first = thread_index() * kGroupCodes;

  std::uint32_t low[kLevels];
  std::uint32_t high[kLevels];
  std::uint32_t at = first;
  std::uint32_t count = first < kElements ? kGroupCodes : 0;
  CKPT_UNROLL
  for (std::uint32_t level = 0; level < kLevels; ++level) {
    const auto valid = static_cast<std::uint32_t>((std::uint64_t{1} << count) - 1);
    low[level] = get_bits(staged, sections.codes[level], at, 0) & valid;
    high[level] = get_bits(staged, sections.codes[level], at, 1) & valid;
    count = count_ones(low[level] & high[level]);
    at = sum_before(count, shared.scan);
  }
  if (first >= kElements) return;
  at += sections.literals;
  std::uint32_t spare[kSpareBits];
  CKPT_UNROLL
  for (std::uint32_t bit = 0; bit < kSpareBits; ++bit)
    spare[bit] = staged.word(sections.spare / 4 + thread_index() * kSpareBits + bit);

  CKPT_NO_UNROLL
  for (std::uint32_t done = 0; done < kGroupCodes; done += kPerQuad) {
    std::uint32_t words[4] = {};
    CKPT_UNROLL
    for (std::uint32_t i = 0; i < kPerQuad; ++i) {
      std::uint32_t rank = 0;
      CKPT_UNROLL
      for (std::uint32_t level = 0; level < kLevels; ++level) {
        if (rank < level * kLevelSymbols) continue;
        rank += (low[level] & 1U) | (high[level] & 1U) << 1U;
        low[level] >>= 1U;
        high[level] >>= 1U;
      }
      std::uint32_t element =
          staged.byte(rank < kSymbols ? offsetof(TileHeader, symbols) + rank : at++);
      if (is_narrow) {
        element <<= kSpareBits;
        CKPT_UNROLL
        for (std::uint32_t bit = 0; bit < kSpareBits; ++bit)
          element |= (spare[bit] >> (done + i) & 1U) << bit;
      }
      CKPT_UNROLL
      for (std::uint32_t k = kWidth - 1; k-- > 0;)
        element = element << 8U | staged.bytes[kPlanesStart + k * kElements + first + done + i];
      constexpr std::uint32_t kMask = kWidth == 4 ? ~0U : 0xffffU;
      element &= kMask;
      words[i * kWidth / 4] |= ((element >> 1U | element << (8 * kWidth - 1)) & kMask)
                               << (i * kWidth % 4 * 8);
    }
    store_quad(tile + std::uint64_t{first + done} * kWidth,
               {words[0], words[1], words[2], words[3]});
  }
}

CKPT_DEVICE void decode(const Transfer& transfer, DecodeShared& shared) {
  const std::uint32_t thread = thread_index();
  const std::uint32_t number = block_index() % kChunkTiles;
  const std::uint64_t tile = transfer.chunk + std::uint64_t{number} * kTileBytes;

  std::uint32_t start = number * kTileBytes;
  std::uint32_t bytes = kTileBytes;
  if (transfer.payload_bytes >= table_bytes(kChunkTiles) && transfer.payload_bytes < kChunkBytes) {
    if (thread < kChunkTiles / 2)
      shared.table[thread] = load_word(transfer.payload + std::uint64_t{thread} * 4);
    sync_block();
    start = table_bytes(kChunkTiles);
    bytes = 0;
    CKPT_NO_UNROLL
    for (std::uint32_t i = 0; i <= number; ++i) {
      start += bytes;
      bytes = (shared.table[i / 2] >> (i % 2 * 16) & 0xffffU) * kSizeUnit;
    }
  }
  if (bytes == 0 || bytes > kTileBytes || start + bytes > transfer.payload_bytes) {
    for_each_quad(0, kTileQuads, [&](std::uint32_t i) { store_quad(tile + i * sizeof(Quad), {}); });
    return;
  }
  const std::uint64_t in = transfer.payload + start;
  if (bytes == kTileBytes) return copy_tile(tile, in, in);

  for_each_quad(in, bytes / sizeof(Quad), [&](std::uint32_t i) {
    shared.staged.quads[i] = load_quad(in + i * sizeof(Quad));
  });
  sync_block();
  shared.staged.header.kind == Kind::kFp32 ? expand<4>(tile, shared) : expand<2>(tile, shared);
}

}  // namespace ckpt::gpu::tile
