#pragma once

#include <cstddef>
#include <cstdint>

// One level of the cascade, for each instruction set. These work on whole groups, so they may read
// and write kLevelSlack bytes past the end of `symbols` and `escaped`.
namespace ckpt::cascade {

inline constexpr std::size_t kLevelSlack = 128;

struct LevelCoder {
  /// Writes the codes of `count` symbols, and the symbols that are none of the three `named`.
  /// Returns how many those are. Codes past `count` in the last group are 0.
  std::uint32_t (*encode)(const std::uint8_t* symbols, std::uint32_t count,
                          const std::uint8_t* named, std::byte* codes, std::uint8_t* escaped);
  /// The inverse. Whatever the codes are, it takes no more of `escaped` than it writes symbols.
  /// Meanwhile it prefetches 1.5 bytes per symbol from `ahead` on, which is about a tile of bf16.
  std::uint32_t (*decode)(const std::byte* codes, std::uint32_t count, const std::uint8_t* named,
                          const std::uint8_t* escaped, std::uint8_t* symbols,
                          const std::byte* ahead);
};

extern const LevelCoder kPortableLevels;
extern const LevelCoder kAvx2Levels;
extern const LevelCoder kAvx512Levels;

}  // namespace ckpt::cascade
