#include "core/codec/layout_guess.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ckpt {
namespace {

constexpr std::size_t kRuns = 16;
constexpr std::size_t kRunBytes = 256;
constexpr std::size_t kSampleBytes = kRuns * kRunBytes;
constexpr float kWorthwhileBits = 7.8F;
// A layout with more planes or a rotation must be better by more than the sample's noise.
constexpr float kMarginBits = 0.1F;

using Histogram = std::array<std::uint16_t, 256>;
using Sample = std::array<std::byte, kSampleBytes>;

// Bits per byte of the `total` bytes counted, corrected for the optimism of a small sample.
float entropy(const Histogram& counts, std::size_t total) {
  static const auto kWeights = [] {
    std::array<float, kSampleBytes + 1> weights{};
    for (std::size_t n = 1; n < weights.size(); ++n) {
      weights[n] = static_cast<float>(static_cast<double>(n) * std::log2(n) - 0.72);
    }
    return weights;
  }();
  std::array<float, 4> sums{};
  for (std::size_t i = 0; i < counts.size(); ++i) sums[i % 4] += kWeights[counts[i]];
  return (kWeights[total] - sums[0] - sums[1] - sums[2] - sums[3]) / static_cast<float>(total);
}

// Whether 8-byte words recur, which in dense numeric data they all but never do. Samples the
// whole block by content, so that both copies of a repeat are chosen however far apart they are.
bool repeats(Bytes block, const Sample& sample) {
  constexpr std::uint64_t kMixer = 0x9e3779b97f4a7c15;
  std::array<std::uint32_t, 1024> seen{};
  const auto was_seen = [&](std::uint64_t mixed) {
    const auto tag = static_cast<std::uint32_t>(mixed >> 16U) | 1U;
    return std::exchange(seen[(mixed >> 48U) % seen.size()], tag) == tag;
  };
  // Near repeats, at any alignment.
  std::size_t hits = 0;
  for (std::size_t at = 0; at + 8 <= sample.size(); at += 3) {
    hits += was_seen(load<std::uint64_t>(Bytes(sample).subspan(at)) * kMixer) ? 1 : 0;
  }
  if (hits > 16) return true;
  // Far repeats, whole cache lines apart, as the rows of a tensor are.
  seen = {};
  hits = 0;
  for (std::size_t at = 0; at + 8 <= block.size(); at += 64) {
    const std::uint64_t mixed = load<std::uint64_t>(block.subspan(at)) * kMixer;
    if (mixed >> 60U == 0) hits += was_seen(mixed) ? 1 : 0;
  }
  return hits > 4;
}

// One histogram per byte position in a 4-byte element.
using PositionCounts = std::array<Histogram, Layout::kWidthMax>;

PositionCounts count_positions(const Sample& sample, Layout layout) {
  PositionCounts counts{};
  for (std::size_t at = 0; at < sample.size(); at += 4) {
    auto word = load<std::uint32_t>(Bytes(sample).subspan(at));
    if (layout.rotated && layout.width == 4) word = std::rotl(word, 1);
    if (layout.rotated && layout.width == 2) {
      word = (word << 1U & 0xfffefffeU) | (word >> 15U & 0x00010001U);
    }
    for (std::size_t k = 0; k < 4; ++k) ++counts[k][word >> (8 * k) & 0xffU];
  }
  return counts;
}

// Fills in `guess.gains` and returns the stored bits per plain byte.
float rate(Guess& guess, const PositionCounts& positions) {
  const std::size_t width = guess.layout.width;
  float bits = 0;
  for (std::size_t plane = 0; plane < width; ++plane) {
    Histogram counts{};
    for (std::size_t k = plane; k < positions.size(); k += width) {
      for (std::size_t i = 0; i < counts.size(); ++i) counts[i] += positions[k][i];
    }
    const float plane_bits = entropy(counts, kSampleBytes / width);
    guess.gains[plane] = plane_bits < kWorthwhileBits;
    // Huffman codes spend at least a bit per byte.
    bits += guess.gains[plane] ? std::max(plane_bits, 1.0F) : 8;
  }
  return bits / static_cast<float>(width);
}

}  // namespace

Guess guess_layout(Bytes block) {
  if (block.size() < 4 * kSampleBytes || block.size() % Layout::kWidthMax != 0) {
    return {.repetitive = true};
  }
  Sample sample;
  const std::size_t stride = round_down(block.size() / kRuns, Layout::kWidthMax);
  for (std::size_t run = 0; run < kRuns; ++run) {
    std::memcpy(&sample[run * kRunBytes], &block[run * stride], kRunBytes);
  }
  if (repeats(block, sample)) return {.repetitive = true};

  const PositionCounts unrotated = count_positions(sample, {});
  Guess best;
  float best_bits = rate(best, unrotated);
  for (const Layout layout :
       {Layout{2, true}, Layout{2, false}, Layout{4, true}, Layout{4, false}}) {
    Guess guess{.layout = layout};
    const float bits = rate(guess, layout.rotated ? count_positions(sample, layout) : unrotated);
    if (bits < best_bits - kMarginBits) {
      best = guess;
      best_bits = bits;
    }
  }
  return best;
}

}  // namespace ckpt
