#include "core/codec/cascade/cascade.h"

#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <functional>

#include "core/codec/planes.h"

namespace ckpt::cascade {
namespace {

using Counts = std::array<std::uint16_t, 256>;
// A level reads one of these and writes the other.
using SymbolBuffer = std::array<std::uint8_t, kTileBytes / 2 + kLevelSlack>;
constexpr std::uint64_t kLowBits = 0x0101010101010101;

struct Choice {
  TileHeader header{};
  std::uint32_t sample_bits = 0;
};

Choice rank_symbols(Kind kind, std::span<const std::uint16_t> counts) {
  std::array<std::uint32_t, kSymbols> best{};
  for (std::uint32_t symbol = 0; symbol < counts.size(); ++symbol) {
    const std::uint32_t key = popularity(symbol, counts[symbol]);
    if (key <= best.back()) continue;
    std::size_t rank = best.size() - 1;
    for (; rank > 0 && best[rank - 1] < key; --rank) best[rank] = best[rank - 1];
    best[rank] = key;
  }
  Choice choice{{kind}, literal_sample_bits(kind)};
  for (std::uint32_t rank = 0; rank < kSymbols; ++rank) {
    choice.header.symbols[rank] = static_cast<std::uint8_t>(~best[rank]);
    choice.sample_bits -= (best[rank] >> 8U) * saved_bits(rank);
  }
  return choice;
}

Choice choose(Bytes tile) {
  Counts all{};
  Counts upper{};
  for (std::uint32_t i = 0; i < kSampleWords; ++i) {
    const auto word = load<std::uint32_t>(tile.subspan(sample_offset(i)));
    ++all[word >> 7U & 0xffU];
    ++upper[word >> 23U & 0xffU];
  }
  std::array<std::uint16_t, (256U >> kSpareBits)> narrow{};
  for (std::size_t i = 0; i < all.size(); ++i) narrow[i >> kSpareBits] += all[i] += upper[i];
  return std::min({rank_symbols(Kind::kBf16, all), rank_symbols(Kind::kFp16, narrow),
                   rank_symbols(Kind::kFp32, upper)},
                  [](const Choice& a, const Choice& b) { return a.sample_bits < b.sample_bits; });
}

Layout layout_of(Kind kind) { return {static_cast<std::uint8_t>(width_of(kind)), true}; }

template <typename Byte>
std::array<Byte*, Layout::kWidthMax> planes_of(Kind kind, Byte* tile, SymbolBuffer& symbols) {
  std::array<Byte*, Layout::kWidthMax> planes{};
  const std::size_t top = width_of(kind) - 1;
  for (std::size_t k = 0; k < top; ++k)
    planes[k] = tile + sizeof(TileHeader) + k * elements_of(kind);
  planes[top] = reinterpret_cast<std::byte*>(symbols.data());
  return planes;
}

// Where the byte of `bit` for the eight elements from `at` lies among the spare bits.
std::size_t spare_byte(std::size_t at, std::size_t bit) {
  return (at / kGroupCodes * kSpareBits + bit) * 4 + at % kGroupCodes / 8;
}

void split_spare_bits(SymbolBuffer& buffer, MutableBytes spare) {
  const MutableBytes symbols = std::as_writable_bytes(std::span(buffer));
  for (std::size_t at = 0; at < elements_of(Kind::kFp16); at += 8) {
    const auto eight = load<std::uint64_t>(symbols.subspan(at));
#pragma GCC unroll 3
    for (std::size_t bit = 0; bit < kSpareBits; ++bit) {
      // The product gathers one bit of each byte in its top byte.
      spare[spare_byte(at, bit)] =
          static_cast<std::byte>((eight >> bit & kLowBits) * 0x0102040810204080 >> 56U);
    }
    store(symbols.subspan(at), eight >> kSpareBits & kLowBits * (0xffU >> kSpareBits));
  }
}

void join_spare_bits(Bytes spare, SymbolBuffer& buffer) {
  static constexpr auto kScattered = [] {
    std::array<std::uint64_t, 256> table{};
    for (std::uint64_t bits = 0; bits < table.size(); ++bits) {
      for (std::size_t i = 0; i < 8; ++i) table[bits] |= (bits >> i & 1U) << 8 * i;
    }
    return table;
  }();
  const MutableBytes symbols = std::as_writable_bytes(std::span(buffer));
  for (std::size_t at = 0; at < elements_of(Kind::kFp16); at += 8) {
    auto eight = (load<std::uint64_t>(symbols.subspan(at)) & kLowBits * (0xffU >> kSpareBits))
                 << kSpareBits;
#pragma GCC unroll 3
    for (std::size_t bit = 0; bit < kSpareBits; ++bit)
      eight |= kScattered[std::to_integer<std::size_t>(spare[spare_byte(at, bit)])] << bit;
    store(symbols.subspan(at), eight);
  }
}

class TileCoder {
 public:
  explicit TileCoder(const LevelCoder& levels) : levels_(levels) {}

  // `out` has room for kTileBytes. Returns how much of it the tile takes.
  std::uint32_t encode(Bytes tile, MutableBytes out) {
    if (is_zero(tile)) return 0;
    Choice choice = choose(tile);
    if (choice.sample_bits <= kWorthwhileSampleBits && try_encode(tile, choice.header, out))
      return stored_bytes(choice.header);
    std::memcpy(out.data(), tile.data(), kTileBytes);
    return kTileBytes;
  }

  bool decode(Bytes in, MutableBytes tile) {
    const auto header = load<TileHeader>(in);
    if (static_cast<std::uint32_t>(header.kind) >= kKinds || stored_bytes(header) != in.size() ||
        header.escaped[0] > elements_of(header.kind) ||
        !std::ranges::is_sorted(header.escaped, std::greater())) {
      return false;
    }
    const Sections sections = sections_of(header);
    std::memcpy(buffers_[kLevels % 2].data(), in.data() + sections.literals,
                header.escaped[kLevels - 1]);
    for (std::size_t level = kLevels; level-- > 0;) {
      const std::uint32_t count = level == 0 ? elements_of(header.kind) : header.escaped[level - 1];
      const std::uint32_t taken =
          levels_.decode(in.data() + sections.codes[level], count,
                         &header.symbols[level * kLevelSymbols], buffers_[(level + 1) % 2].data(),
                         buffers_[level % 2].data(), in.data() + (level == 0 ? in.size() : 0));
      if (taken != header.escaped[level]) return false;
    }
    if (header.kind == Kind::kFp16) join_spare_bits(in.subspan(sections.spare), buffers_[0]);
    join_planes(layout_of(header.kind), planes_of(header.kind, in.data(), buffers_[0]), tile);
    return true;
  }

 private:
  bool try_encode(Bytes tile, TileHeader& header, MutableBytes out) {
    split_planes(layout_of(header.kind), tile, planes_of(header.kind, out.data(), buffers_[0]));
    if (header.kind == Kind::kFp16)
      split_spare_bits(buffers_[0], out.subspan(sections_of(header).spare));
    std::uint32_t count = elements_of(header.kind);
    for (std::size_t level = 0; level < kLevels; ++level) {
      count = levels_.encode(
          buffers_[level % 2].data(), count, &header.symbols[level * kLevelSymbols],
          out.data() + sections_of(header).codes[level], buffers_[(level + 1) % 2].data());
      header.escaped[level] = static_cast<std::uint16_t>(count);
      // The counts so far give the least that the rest can take.
      if (stored_bytes(header) == kTileBytes) return false;
    }
    const Sections sections = sections_of(header);
    store(out, header);
    std::memcpy(out.data() + sections.literals, buffers_[kLevels % 2].data(), count);
    std::memset(out.data() + sections.end, 0, stored_bytes(header) - sections.end);
    return true;
  }

  const LevelCoder& levels_;
  alignas(64) std::array<SymbolBuffer, 2> buffers_{};
};

}  // namespace

const LevelCoder& best_levels() {
  // As Highway sees it, so that hwy::DisableTargets holds for the planes and the levels alike.
  static const std::int64_t kTargets = hwy::SupportedTargets();
  if ((kTargets & HWY_AVX3_DL) != 0) return kAvx512Levels;
  return (kTargets & HWY_AVX2) != 0 ? kAvx2Levels : kPortableLevels;
}

std::optional<std::size_t> encode(Bytes plain, MutableBytes payload, const LevelCoder& levels) {
  const std::size_t tiles = plain.size() / kTileBytes;
  std::size_t size = table_bytes(static_cast<std::uint32_t>(tiles));
  if (size > payload.size()) return std::nullopt;
  std::memset(payload.data(), 0, size);
  TileCoder coder(levels);
  std::array<std::byte, kTileBytes> last;
  for (std::size_t i = 0; i < tiles; ++i) {
    const MutableBytes room = payload.subspan(size);
    const bool is_tight = room.size() < kTileBytes;
    const std::uint32_t bytes =
        coder.encode(plain.subspan(i * kTileBytes, kTileBytes), is_tight ? last : room);
    if (bytes > room.size()) return std::nullopt;
    if (is_tight) std::copy_n(last.begin(), bytes, room.begin());
    store(payload.subspan(2 * i), static_cast<std::uint16_t>(bytes / kSizeUnit));
    size += bytes;
  }
  return size;
}

bool decode(Bytes payload, MutableBytes plain, const LevelCoder& levels) {
  const std::size_t tiles = plain.size() / kTileBytes;
  const std::size_t table = table_bytes(static_cast<std::uint32_t>(tiles));
  if (plain.size() % kTileBytes != 0 || payload.size() < table) return false;
  Bytes rest = payload.subspan(table);
  TileCoder coder(levels);
  for (std::size_t i = 0; i < tiles; ++i) {
    const std::size_t bytes = std::size_t{kSizeUnit} * load<std::uint16_t>(payload.subspan(2 * i));
    const MutableBytes tile = plain.subspan(i * kTileBytes, kTileBytes);
    if (bytes > rest.size() || bytes > kTileBytes) return false;
    if (bytes == 0) {
      std::memset(tile.data(), 0, kTileBytes);
    } else if (bytes == kTileBytes) {
      std::memcpy(tile.data(), rest.data(), kTileBytes);
    } else if (!coder.decode(rest.first(bytes), tile)) {
      return false;
    }
    rest = rest.subspan(bytes);
  }
  return rest.empty();
}

}  // namespace ckpt::cascade
