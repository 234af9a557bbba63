#pragma once

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "core/base/bytes.h"
#include "core/codec/chunk_codec.h"

namespace ckpt {

enum class Content { kBf16, kFp32, kFp16, kFp8, kNoise, kText, kZeros };

/// Data of a kind that jobs hold. The floats are Gaussian, as freshly initialised weights are.
inline std::vector<std::byte> synthetic(Content content, std::size_t size, unsigned seed = 1) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> weight(0, 0.02F);
  std::vector<std::byte> data(size + 8);
  const auto fill = [&](auto next) {
    for (std::size_t at = 0; at < size; at += sizeof next())
      store(MutableBytes(data).subspan(at), next());
  };
  // A float with fewer bits, truncated.
  const auto narrowed = [&](unsigned exponent_bits, unsigned mantissa_bits, float scale) {
    const auto bits = std::bit_cast<std::uint32_t>(weight(random) * scale);
    const int exponent = static_cast<int>(bits >> 23U & 0xffU) - 128 + (1 << (exponent_bits - 1));
    return (bits >> 31U << exponent_bits | static_cast<unsigned>(std::max(exponent, 0)))
               << mantissa_bits |
           (bits & 0x7fffffU) >> (23 - mantissa_bits);
  };
  if (content == Content::kBf16)
    fill([&] { return static_cast<std::uint16_t>(narrowed(8, 7, 1)); });
  if (content == Content::kFp32) fill([&] { return weight(random); });
  if (content == Content::kFp16)
    fill([&] { return static_cast<std::uint16_t>(narrowed(5, 10, 1)); });
  if (content == Content::kFp8)
    fill([&] { return static_cast<std::uint8_t>(narrowed(4, 3, 1000)); });
  if (content == Content::kNoise) fill([&] { return random(); });
  if (content == Content::kText)
    fill([&] { return 0x2061616161616161 + random() % 200 * 0x10101; });
  data.resize(size);
  return data;
}

/// Hashes and encodes a chunk, as ChunkStore does.
inline Bytes make_record(Bytes plain, RecordHeader& header, MutableBytes buffer) {
  header = describe_chunk(plain);
  return header.encoding == Encoding::kZero
             ? seal_record(header, buffer)
             : ChunkCodec::local().encode_record(plain, true, header, buffer);
}

}  // namespace ckpt
