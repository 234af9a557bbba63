#pragma once

#include "core/codec/gpu/tile_block.h"

// Chooses a tile's kind and symbols, and finds its size, so that the encode kernel can write each
// tile straight to its place in the host's memory.
namespace ckpt::gpu::tile {

struct PlanShared {
  std::uint32_t counts[kKinds][256];
  std::uint32_t saved_bits[kKinds];
  std::uint8_t symbols[kKinds][kSymbols];
  std::uint8_t ranks[256];
  std::uint32_t escaped[kLevels];
  std::uint32_t bits_seen;
  union {
    TileHeader header;
    std::uint32_t header_words[sizeof(TileHeader) / 4];
  };
};

CKPT_DEVICE void count_sample(std::uint64_t tile, PlanShared& shared) {
  static_assert(kSampleWords == kTileThreads);
  const std::uint32_t word = load_word(tile + sample_offset(thread_index()));
  for (std::uint32_t shift = 7; shift < 32; shift += 16) {
    add_shared(shared.counts[0][word >> shift & 0xffU], 1);
    add_shared(shared.counts[1][(word >> shift & 0xffU) >> kSpareBits], 1);
  }
  add_shared(shared.counts[2][word >> 23U & 0xffU], 1);
}

CKPT_DEVICE void rank_symbols(PlanShared& shared) {
  CKPT_NO_UNROLL
  for (std::uint32_t i = thread_index(); i < kKinds * 256; i += kTileThreads) {
    const std::uint32_t kind = i / 256;
    const std::uint32_t symbol = i % 256;
    const std::uint32_t count = shared.counts[kind][symbol];
    // An unused symbol is named only if too few are used, and then it is one of the lowest.
    if (count == 0 && symbol >= kSymbols) continue;
    std::uint32_t rank = 0;
    CKPT_NO_UNROLL
    for (std::uint32_t other = 0; other < 256; ++other)
      rank += popularity(other, shared.counts[kind][other]) > popularity(symbol, count) ? 1 : 0;
    if (rank >= kSymbols) continue;
    shared.symbols[kind][rank] = static_cast<std::uint8_t>(symbol);
    add_shared(shared.saved_bits[kind], count * saved_bits(rank));
  }
}

template <std::uint32_t kWidth>
CKPT_DEVICE void count_escapes(std::uint64_t tile, PlanShared& shared) {
  std::uint32_t bits_seen = 0;
  std::uint32_t escaped = 0;  // a byte for each level
  for_each_element<kWidth>(tile, [&](std::uint32_t /*i*/, std::uint32_t element) {
    bits_seen |= element;
    const std::uint32_t level = shared.ranks[element >> (8 * kWidth - 8)] / kLevelSymbols;
    escaped += static_cast<std::uint32_t>(0x01010101ULL >> (32 - 8 * level));
  });
  if (bits_seen != 0) shared.bits_seen = 1;
  for (std::uint32_t level = 0; level < kLevels; ++level)
    add_shared(shared.escaped[level], escaped >> 8 * level & 0xffU);
}

CKPT_DEVICE void plan(const Transfer& transfer, PlanShared& shared) {
  const std::uint32_t thread = thread_index();
  const std::uint32_t number = block_index() % kChunkTiles;
  const std::uint64_t tile = transfer.chunk + std::uint64_t{number} * kTileBytes;
  for (std::uint32_t i = thread; i < sizeof shared / 4; i += kTileThreads)
    reinterpret_cast<std::uint32_t*>(&shared)[i] = 0;
  sync_block();
  count_sample(tile, shared);
  sync_block();
  rank_symbols(shared);
  sync_block();

  std::uint32_t best = 0;
  std::uint32_t best_bits = ~0U;
  for (std::uint32_t kind = 0; kind < kKinds; ++kind) {
    const std::uint32_t bits = literal_sample_bits(Kind{kind}) - shared.saved_bits[kind];
    best = bits < best_bits ? kind : best;
    best_bits = bits < best_bits ? bits : best_bits;
  }
  if (thread < kSymbols) shared.header.symbols[thread] = shared.symbols[best][thread];
  if (thread == 0) shared.header.kind = Kind{best};
  sync_block();
  fill_ranks(shared.header, shared.ranks);
  Kind{best} == Kind::kFp32 ? count_escapes<4>(tile, shared) : count_escapes<2>(tile, shared);
  sync_block();
  if (thread < kLevels)
    shared.header.escaped[thread] = static_cast<std::uint16_t>(shared.escaped[thread]);
  sync_block();

  const std::uint64_t plan = transfer.payload + kChunkBytes;
  if (thread < sizeof(TileHeader) / 4) {
    store_word(plan + number * sizeof(TileHeader) + std::uint64_t{thread} * 4,
               shared.header_words[thread]);
  }
  if (thread == 0) {
    store_word(plan + offsetof(Plan, tile_bytes) + std::uint64_t{number} * 4,
               shared.bits_seen == 0               ? 0
               : best_bits > kWorthwhileSampleBits ? kTileBytes
                                                   : stored_bytes(shared.header));
  }
}

}  // namespace ckpt::gpu::tile
