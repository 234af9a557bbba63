#include <gtest/gtest.h>

#include "core/base/bytes.h"
#include "core/base/log.h"
#include "core/base/mapping.h"
#include "core/base/units.h"

namespace ckpt {
namespace {

TEST(Mapping, ABigOneStartsAtAHugePageWhateverItsSize) {
  std::vector<Mapping> held;
  for (const std::size_t size : {2 * kMiB, 2 * kMiB + 1, 2 * kMiB + 4096, 5 * kMiB}) {
    const MutableBytes bytes = held.emplace_back(Mapping::anonymous(size)).bytes();
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(bytes.data()) % (2 * kMiB), 0U) << size;
    ASSERT_EQ(bytes.size(), size);
    bytes.front() = bytes.back() = std::byte{1};
  }
}

TEST(Units, SizesReadAsPeopleTypeThem) {
  EXPECT_EQ(parse_size("512M"), 512 * kMiB);
  EXPECT_EQ(parse_size("1.5GiB"), 1536 * kMiB);
  EXPECT_EQ(parse_size(" 2 gb "), 2'000'000'000U);
  EXPECT_EQ(parse_size("4Ki"), 4096U);
  EXPECT_EQ(parse_size("0"), 0U);
  for (const char* bad : {"", "M", "-1", "1,5G", "1G 2M", "5 apples", "nan", "99999999999T"}) {
    EXPECT_EQ(parse_size(bad), std::nullopt) << bad;
  }
}

TEST(Units, DurationsReadAsPeopleTypeThem) {
  EXPECT_EQ(parse_duration("500ms"), Duration(500));
  EXPECT_EQ(parse_duration("30"), Duration(30'000));
  EXPECT_EQ(parse_duration("1.5 Min"), Duration(90'000));
  EXPECT_EQ(parse_duration("1h30m"), Duration(5'400'000));
  for (const char* bad : {"", "s", "-1s", "1m 30", "soon", "9999999h"}) {
    EXPECT_EQ(parse_duration(bad), std::nullopt) << bad;
  }
}

TEST(Printable, KeepsTextAndSpellsOutTheRest) {
  EXPECT_EQ(printable("caf\xc3\xa9 \xf0\x9f\x98\x80"), "caf\xc3\xa9 \xf0\x9f\x98\x80");
  EXPECT_EQ(printable("a\x1b[0m\n"), "a\\x1b[0m\\x0a");
  EXPECT_EQ(printable("\xc2\x9b"), "\\xc2\\x9b");  // an 8-bit escape
  EXPECT_EQ(printable("\xed\xa0\x80\xc3"), "\\xed\\xa0\\x80\\xc3");
}

TEST(IsZero, SeesAnyByte) {
  for (const std::size_t size : {1, 63, 64, 65, 129, 1000}) {
    std::vector<std::byte> bytes(size);
    EXPECT_TRUE(is_zero(bytes));
    for (std::byte& byte : bytes) {
      byte = std::byte{1};
      EXPECT_FALSE(is_zero(bytes));
      byte = {};
    }
  }
}

}  // namespace
}  // namespace ckpt
