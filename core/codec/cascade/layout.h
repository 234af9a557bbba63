#pragma once

#include <cstdint>

// The bytes of Encoding::kCascade, and the choices that every encoder makes alike. The CPU's code
// and the GPU's share this file. docs/format.md describes the encoding.
namespace ckpt::cascade {

inline constexpr std::uint32_t kTileBytes = 32768;
/// Sizes count in this unit. A tile of size 0 is zeros, and one of kTileBytes is stored as it is.
inline constexpr std::uint32_t kSizeUnit = 32;
inline constexpr std::uint32_t kLevels = 4;
/// Each level names this many symbols. Its last code passes the symbol on to the next level.
inline constexpr std::uint32_t kLevelSymbols = 3;
inline constexpr std::uint32_t kSymbols = kLevels * kLevelSymbols;
/// Codes are stored by groups: a word of their low bits, and then a word of their high bits.
inline constexpr std::uint32_t kGroupCodes = 32;
inline constexpr std::uint32_t kGroupBytes = 8;
/// fp16 has that many bits of its mantissa in the byte where the others have only their exponent.
inline constexpr std::uint32_t kSpareBits = 3;

enum class Kind : std::uint32_t { kBf16 = 0, kFp16 = 1, kFp32 = 2 };
inline constexpr std::uint32_t kKinds = 3;

constexpr std::uint32_t width_of(Kind kind) { return kind == Kind::kFp32 ? 4 : 2; }
constexpr std::uint32_t elements_of(Kind kind) {
  return kind == Kind::kFp32 ? kTileBytes / 4 : kTileBytes / 2;
}
constexpr std::uint32_t in_units(std::uint32_t bytes) {
  return (bytes + kSizeUnit - 1) / kSizeUnit;
}
constexpr std::uint32_t code_bytes(std::uint32_t codes) {
  return (codes + kGroupCodes - 1) / kGroupCodes * kGroupBytes;
}
/// A payload starts with its tiles' sizes, of two bytes each.
constexpr std::uint32_t table_bytes(std::uint32_t tiles) { return in_units(2 * tiles) * kSizeUnit; }

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for the GPU
struct TileHeader {
  Kind kind;
  std::uint8_t symbols[kSymbols];
  std::uint16_t escaped[kLevels];  ///< How many symbols each level passes on.
  std::uint32_t zeros[2];
};
static_assert(sizeof(TileHeader) == kSizeUnit);

/// Where the parts of a coded tile start. The planes of the elements' lower bytes follow the
/// header.
struct Sections {
  std::uint32_t spare;  ///< fp16 only: for each group, a word per spare bit.
  std::uint32_t codes[kLevels];
  std::uint32_t literals;  ///< The symbols that no level names.
  std::uint32_t end;
};
// NOLINTEND(modernize-avoid-c-arrays)

constexpr Sections sections_of(const TileHeader& header) {
  std::uint32_t count = elements_of(header.kind);
  Sections sections{};
  sections.spare = sizeof(TileHeader) + kTileBytes - count;
  std::uint32_t at = sections.spare + (header.kind == Kind::kFp16 ? count / 8 * kSpareBits : 0);
  for (std::uint32_t level = 0; level < kLevels; ++level) {
    sections.codes[level] = at;
    at += code_bytes(count);
    count = header.escaped[level];
  }
  sections.literals = at;
  sections.end = at + count;
  return sections;
}

/// The size of a tile that is not zeros, in bytes.
constexpr std::uint32_t stored_bytes(const TileHeader& header) {
  const std::uint32_t bytes = in_units(sections_of(header).end) * kSizeUnit;
  return bytes < kTileBytes ? bytes : kTileBytes;
}

// An encoder picks the kind and the symbols from a sample of the tile's 4-byte words.
inline constexpr std::uint32_t kSampleWords = 512;
constexpr std::uint32_t sample_offset(std::uint32_t index) { return index * 64 + index % 16 * 4; }

/// Sorts the commoner symbol first, and of two equally common ones the lower.
constexpr std::uint32_t popularity(std::uint32_t symbol, std::uint32_t count) {
  return count << 8U | (255 - symbol);
}
/// What the sample would take if no level named any symbol.
constexpr std::uint32_t literal_sample_bits(Kind kind) {
  constexpr std::uint32_t kLiteralBits = 2 * kLevels + 8;
  return kind == Kind::kFp32   ? kSampleWords * (24 + kLiteralBits)
         : kind == Kind::kFp16 ? 2 * kSampleWords * (8 + kSpareBits + kLiteralBits)
                               : 2 * kSampleWords * (8 + kLiteralBits);
}
/// What each use of the symbol at `rank` saves of that.
constexpr std::uint32_t saved_bits(std::uint32_t rank) {
  return 8 + 2 * (kLevels - 1 - rank / kLevelSymbols);
}
/// A tile whose sample takes more than this is stored as it is.
inline constexpr std::uint32_t kWorthwhileSampleBits = kSampleWords * 31;

}  // namespace ckpt::cascade
