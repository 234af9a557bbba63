#pragma once

#include "core/codec/gpu/tile_block.h"

// Builds a planned tile in shared memory, and writes it to the payload.
namespace ckpt::gpu::tile {

struct EncodeShared {
  Staged staged;
  Scan scan;
  std::uint32_t tile_bytes[kChunkTiles];
  std::uint8_t ranks[256];
};

/// Adds a thread's codes to the level that starts at byte `section`, from code `at` on.
CKPT_DEVICE void put_codes(Staged& staged, std::uint32_t section, std::uint32_t at,
                           std::uint32_t low, std::uint32_t high) {
  const std::uint32_t index = section / 4 + at / kGroupCodes * 2;
  CKPT_UNROLL
  for (std::uint32_t half = 0; half < 2; ++half) {
    const std::uint64_t bits = std::uint64_t{half == 0 ? low : high} << at % kGroupCodes;
    const auto first = static_cast<std::uint32_t>(bits);
    const auto second = static_cast<std::uint32_t>(bits >> 32U);
    if (first != 0) or_shared(staged.word(index + half), first);
    if (second != 0) or_shared(staged.word(index + half + 2), second);
  }
}

template <std::uint32_t kWidth>
CKPT_DEVICE void build(std::uint64_t tile, EncodeShared& shared) {
  constexpr std::uint32_t kElements = kTileBytes / kWidth;
  Staged& staged = shared.staged;
  const Sections sections = sections_of(staged.header);
  const bool is_narrow = staged.header.kind == Kind::kFp16;
  const std::uint32_t first = thread_index() * kGroupCodes;

  std::uint32_t low[kLevels] = {};
  std::uint32_t high[kLevels] = {};
  std::uint32_t counts[kLevels] = {};
  std::uint32_t spare[kSpareBits] = {};
  std::uint32_t literals = 0;
  for_each_element<kWidth>(tile, [&](std::uint32_t i, std::uint32_t element) {
    CKPT_UNROLL
    for (std::uint32_t k = 0; k + 1 < kWidth; ++k) {
      staged.bytes[kPlanesStart + k * kElements + first + i] =
          static_cast<std::uint8_t>(element >> 8 * k);
    }
    const std::uint32_t top = element >> (8 * kWidth - 8);
    CKPT_UNROLL
    for (std::uint32_t bit = 0; bit < kSpareBits; ++bit) spare[bit] |= (top >> bit & 1U) << i;
    const std::uint32_t rank = shared.ranks[top];
    CKPT_UNROLL
    for (std::uint32_t level = 0; level < kLevels; ++level) {
      if (rank < level * kLevelSymbols) continue;
      const std::uint32_t rest = rank - level * kLevelSymbols;
      const std::uint32_t code = rest < kLevelSymbols ? rest : kLevelSymbols;
      low[level] |= (code & 1U) << counts[level];
      high[level] |= (code >> 1U) << counts[level]++;
    }
    literals |= rank == kSymbols ? 1U << i : 0;
  });
  if (is_narrow) {
    CKPT_UNROLL
    for (std::uint32_t bit = 0; bit < kSpareBits; ++bit)
      staged.word(sections.spare / 4 + thread_index() * kSpareBits + bit) = spare[bit];
  }

  // No sum exceeds 16 bits, so one scan does for two.
  const std::uint32_t upper = sum_before(counts[1] | counts[2] << 16U, shared.scan);
  const std::uint32_t lower = sum_before(counts[3] | count_ones(literals) << 16U, shared.scan);
  const std::uint32_t starts[kLevels] = {first, upper & 0xffffU, upper >> 16U, lower & 0xffffU};
  CKPT_UNROLL
  for (std::uint32_t level = 0; level < kLevels; ++level)
    put_codes(staged, sections.codes[level], starts[level], low[level], high[level]);
  sync_block();

  std::uint32_t at = sections.literals + (lower >> 16U);
  for (; literals != 0; literals &= literals - 1) {
    const std::uint32_t i = count_ones((literals & -literals) - 1);
    const std::uint32_t offset = (first + i + 1) * kWidth - 2;
    const std::uint32_t top = load_word(tile + (offset & ~3U)) >> (offset % 4 * 8 + 7) & 0xffU;
    staged.byte(at++) = static_cast<std::uint8_t>(is_narrow ? top >> kSpareBits : top);
  }
}

CKPT_DEVICE void encode(const Transfer& transfer, bool compress, EncodeShared& shared) {
  const std::uint32_t thread = thread_index();
  const std::uint32_t number = block_index() % kChunkTiles;
  const std::uint64_t tile = transfer.chunk + std::uint64_t{number} * kTileBytes;
  const std::uint64_t plan = transfer.payload + kChunkBytes;

  constexpr std::uint32_t kHeaderQuads = sizeof(TileHeader) / sizeof(Quad);
  for (std::uint32_t i = thread; i < kTileQuads; i += kTileThreads) {
    shared.staged.quads[i] = compress && i < kHeaderQuads
                                 ? load_quad(plan + number * sizeof(TileHeader) + i * sizeof(Quad))
                                 : Quad{};
  }
  if (thread < kChunkTiles) {
    shared.tile_bytes[thread] =
        compress ? load_word(plan + offsetof(Plan, tile_bytes) + std::uint64_t{thread} * 4)
                 : kTileBytes;
  }
  sync_block();
  std::uint32_t start = 0;
  std::uint32_t total = table_bytes(kChunkTiles);
  CKPT_NO_UNROLL
  for (std::uint32_t i = 0; i < kChunkTiles; ++i) {
    start = i == number ? total : start;
    total += shared.tile_bytes[i];
  }

  const bool is_raw = total >= kChunkBytes;
  if (number == 0 && thread == 0)
    store_word(plan + offsetof(Plan, payload_bytes), is_raw ? kChunkBytes : total);
  if (number == 0 && !is_raw && thread < kChunkTiles / 2) {
    const std::uint32_t* pair = shared.tile_bytes + std::size_t{2} * thread;
    store_word(transfer.payload + std::uint64_t{thread} * 4,
               pair[0] / kSizeUnit | pair[1] / kSizeUnit << 16U);
  }
  const std::uint64_t out = transfer.payload + (is_raw ? number * kTileBytes : start);
  const std::uint32_t bytes = is_raw ? kTileBytes : shared.tile_bytes[number];
  if (bytes == 0) return;
  if (bytes == kTileBytes) return copy_tile(out, tile, out);

  fill_ranks(shared.staged.header, shared.ranks);
  shared.staged.header.kind == Kind::kFp32 ? build<4>(tile, shared) : build<2>(tile, shared);
  sync_block();
  for_each_quad(out, bytes / sizeof(Quad), [&](std::uint32_t i) {
    store_quad(out + i * sizeof(Quad), shared.staged.quads[i]);
  });
}

}  // namespace ckpt::gpu::tile
