#include "core/codec/cascade/cascade.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "tests/support/data.h"

namespace ckpt::cascade {
namespace {

std::vector<const LevelCoder*> usable_levels() {
  std::vector<const LevelCoder*> all = {&kPortableLevels, &best_levels()};
  if (__builtin_cpu_supports("avx2")) all.push_back(&kAvx2Levels);
  return all;
}

Data encoded(const Data& plain, const LevelCoder& levels = best_levels()) {
  Data payload(plain.size() + kKiB);
  payload.resize(encode(plain, payload, levels).value());
  return payload;
}

RC_GTEST_PROP(Cascade, EveryInstructionSetGivesTheSameBytesAndDecodesThem, ()) {
  Data plain;
  while (plain.size() < std::size_t{3} * kTileBytes) {
    const Data more = synthetic(static_cast<Content>(*rc::gen::inRange(0, 7)),
                                4 * *rc::gen::inRange<std::size_t>(1000, 20'000),
                                *rc::gen::arbitrary<unsigned>());
    plain.insert(plain.end(), more.begin(), more.end());
  }
  plain.resize(round_down(plain.size(), kTileBytes));
  const Data payload = encoded(plain, kPortableLevels);
  for (const LevelCoder* levels : usable_levels()) {
    Data decoded(plain.size(), std::byte{7});
    const bool agrees =
        encoded(plain, *levels) == payload && decode(payload, decoded, *levels) && decoded == plain;
    RC_ASSERT(agrees);
  }
}

TEST(Cascade, ShrinksEachFloatFormat) {
  const auto ratio = [](Content content) {
    return static_cast<double>(kMiB) /
           static_cast<double>(encoded(synthetic(content, kMiB)).size());
  };
  EXPECT_GT(ratio(Content::kBf16), 1.49);
  EXPECT_GT(ratio(Content::kFp32), 1.19);
  EXPECT_GT(ratio(Content::kFp16), 1.16);
  EXPECT_GT(ratio(Content::kNoise), 0.999);
  EXPECT_GT(ratio(Content::kZeros), 10'000);
}

TEST(Cascade, NeverWritesPastARoomThatIsTooSmall) {
  const Data plain = synthetic(Content::kBf16, std::size_t{2} * kTileBytes);
  const Data payload = encoded(plain);
  for (const std::size_t size : {std::size_t{0}, std::size_t{40}, payload.size() - 1}) {
    Data room(size);
    EXPECT_FALSE(encode(plain, room));
  }
  Data exact(payload.size());
  EXPECT_EQ(encode(plain, exact), payload.size());
  EXPECT_EQ(exact, payload);
}

// The sanitizers are what would notice.
TEST(Cascade, StaysWithinItsBuffersWhateverThePayloadHolds) {
  for (const Content content : {Content::kBf16, Content::kFp16, Content::kFp32}) {
    const Data plain = synthetic(content, kTileBytes);
    const Data payload = encoded(plain);
    Data decoded(plain.size());
    for (std::size_t at = 0; at < payload.size(); at += at < 64 ? 1 : 211) {
      Data damaged = payload;
      damaged[at] ^= std::byte{0xff};
      for (const LevelCoder* levels : usable_levels())
        static_cast<void>(decode(damaged, decoded, *levels));
      EXPECT_FALSE(decode(Data(payload.begin(), payload.begin() + static_cast<std::ptrdiff_t>(at)),
                          decoded));
    }
  }
}

TEST(Cascade, AFlippedByteFailsAVerifyAndNeverGivesARestoreWrongBytes) {
  const Data plain = synthetic(Content::kBf16, kTileBytes);
  Data record(kRecordBytesMax);
  RecordHeader header;
  record.resize(make_record(plain, header, record).size());
  ASSERT_EQ(header.encoding, Encoding::kCascade);
  Data decoded(plain.size());
  for (std::size_t at = 0; at < record.size(); at += at < 160 ? 1 : 97) {
    record[at] ^= std::byte{0x10};
    EXPECT_FALSE(ChunkCodec::local().decode_record(record, header.hash, decoded));
    EXPECT_TRUE(
        !ChunkCodec::local().decode_record(record, header.hash, decoded, Check::kPlainBytes) ||
        decoded == plain);
    record[at] ^= std::byte{0x10};
  }
}

TEST(Cascade, IsForDenseFloatsOnly) {
  const auto encoding = [](Content content, std::size_t size) {
    const Data plain = synthetic(content, size);
    Data record(kRecordBytesMax);
    RecordHeader header = describe_chunk(plain);
    ChunkCodec::local().encode_record(plain, true, header, record);
    return header.encoding;
  };
  EXPECT_EQ(encoding(Content::kBf16, kMiB), Encoding::kCascade);
  EXPECT_EQ(encoding(Content::kFp32, kMiB), Encoding::kCascade);
  EXPECT_EQ(encoding(Content::kBf16, kMiB + 4), Encoding::kPlanes);
  EXPECT_EQ(encoding(Content::kText, kMiB), Encoding::kPlanes);
}

}  // namespace
}  // namespace ckpt::cascade
