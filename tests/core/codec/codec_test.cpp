#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <zstd.h>

#include "core/codec/chunk_codec.h"
#include "tests/support/data.h"

namespace ckpt {
namespace {

struct Encoded {
  explicit Encoded(Bytes plain) : buffer(kRecordBytesMax) {
    buffer.resize(make_record(plain, header, buffer).size());
  }

  RecordHeader header;
  Data buffer;
};

double size_against_zstd(const Data& plain) {
  Data out(ZSTD_compressBound(plain.size()));
  const std::size_t baseline = ZSTD_compress(out.data(), out.size(), plain.data(), plain.size(), 1);
  return Encoded(plain).header.payload_bytes / static_cast<double>(baseline);
}

RC_GTEST_PROP(Codec, RoundTripsAnyMixtureAndNeverExpands, ()) {
  Data plain = {std::byte{1}};
  for (int part = *rc::gen::inRange(0, 4); part > 0; --part) {
    const Data more = synthetic(static_cast<Content>(*rc::gen::inRange(0, 7)),
                                *rc::gen::inRange(0, 300'000), *rc::gen::arbitrary<unsigned>());
    plain.insert(*rc::gen::arbitrary<bool>() ? plain.begin() : plain.end(), more.begin(),
                 more.end());
  }
  const Encoded record(plain);
  RC_ASSERT(record.header.payload_bytes <= plain.size());
  Data decoded(plain.size());
  RC_ASSERT(ChunkCodec::local().decode_record(record.buffer, hash_of(plain), decoded));
  const bool same = decoded == plain;
  RC_ASSERT(same);
}

TEST(Planes, PutTheExponentInTheTopPlaneAtAnyLength) {
  for (std::size_t count = 1; count < 100; ++count) {
    const std::vector<float> values(count, -3.0F);  // sign 1, exponent 0x80, mantissa 0x400000
    Data planes(4 * count);
    split_planes({4, true}, std::as_bytes(std::span(values)),
                 {planes.data(), &planes[count], &planes[2 * count], &planes[3 * count]});
    Data expected;
    for (const int byte : {0x01, 0x00, 0x80, 0x80})
      expected.insert(expected.end(), count, std::byte(byte));
    EXPECT_EQ(planes, expected);
  }
}

TEST(LayoutGuess, TellsTheFloatFormatsApart) {
  const auto guess = [](Content content) { return guess_layout(synthetic(content, 256 * kKiB)); };
  using Gains = std::array<bool, 4>;
  EXPECT_EQ(guess(Content::kBf16).layout, (Layout{2, true}));
  EXPECT_EQ(guess(Content::kBf16).gains, (Gains{false, true}));
  EXPECT_EQ(guess(Content::kFp32).layout, (Layout{4, true}));
  EXPECT_EQ(guess(Content::kFp32).gains, (Gains{false, false, false, true}));
  EXPECT_EQ(guess(Content::kFp16).layout.width, 2);
  EXPECT_EQ(guess(Content::kFp8).layout.width, 1);
  EXPECT_EQ(guess(Content::kFp8).gains, Gains{true});
  EXPECT_EQ(guess(Content::kNoise).gains, Gains{});
  EXPECT_TRUE(guess(Content::kText).repetitive);
}

TEST(Codec, BeatsZstdOnFloatsAndMatchesItElsewhere) {
  EXPECT_LT(size_against_zstd(synthetic(Content::kBf16, kMiB)), 0.87);
  EXPECT_LT(size_against_zstd(synthetic(Content::kFp32, kMiB)), 0.92);
  for (const Content content : {Content::kFp16, Content::kFp8, Content::kNoise, Content::kText}) {
    EXPECT_LT(size_against_zstd(synthetic(content, kMiB)), 1.01);
  }
  const Data row = synthetic(Content::kBf16, 24 * kKiB);
  Data repeated_rows;
  for (int i = 0; i < 40; ++i) repeated_rows.insert(repeated_rows.end(), row.begin(), row.end());
  EXPECT_LT(size_against_zstd(repeated_rows), 1.01);
}

TEST(Codec, StoresZerosAsAHeaderAlone) {
  const Encoded record(Data(kChunkBytesMax, std::byte{0}));
  EXPECT_EQ(record.header.encoding, Encoding::kZero);
  EXPECT_EQ(record.buffer.size(), kRecordAlignment);
}

TEST(Codec, NoticesEveryFlippedByteOfARecord) {
  for (const Content content : {Content::kText, Content::kNoise}) {
    const Data plain = synthetic(content, 3000);
    Encoded record(plain);
    Data decoded(plain.size());
    for (std::byte& byte : record.buffer) {
      byte ^= std::byte{0x40};
      EXPECT_FALSE(ChunkCodec::local().decode_record(record.buffer, record.header.hash, decoded));
      byte ^= std::byte{0x40};
    }
    EXPECT_FALSE(ChunkCodec::local().decode_record(record.buffer, Hash{1, 2}, decoded));
  }
}

}  // namespace
}  // namespace ckpt
