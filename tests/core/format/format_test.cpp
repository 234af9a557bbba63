#include <gmock/gmock.h>
#include <rapidcheck/gtest.h>

#include "core/format/index.h"
#include "tests/support/data.h"

namespace ckpt {
namespace {

using testing::HasSubstr;

Manifest small_manifest() {
  return {.id = "0123456789abcdef",
          .processes = {{.pid = 7}},
          .streams = {{.name = "a", .bytes = 10 * kMiB}},
          .packs = {{"p.pack", 8 * kMiB}},
          .index = {"i.index", 16}};
}

std::string index_failure(const std::vector<Extent>& extents) {
  Manifest manifest = small_manifest();
  const Data file = serialize_index(extents);
  manifest.index_hash = hash_of(file);
  return failure_of([&] { EXPECT_EQ(parse_index(file, manifest, "i"), extents); });
}

TEST(Hash, IsXxh3With128Bits) {
  EXPECT_EQ(to_hex(hash_of({})), "99aa06d3014798d86001c324468d497f");
  const Hash hash = hash_of(text_bytes("ckpt"));
  EXPECT_EQ(parse_hash(to_hex(hash)), hash);
}

RC_GTEST_PROP(Extents, ResolveAsIfWrittenInOrder, ()) {
  constexpr std::uint64_t kSize = 200;
  std::vector<Extent> extents(*rc::gen::inRange(0, 20));
  std::vector<const Extent*> expected(kSize);
  for (std::uint64_t i = 0; i < extents.size(); ++i) {
    Extent& extent = extents[i];
    extent.sequence = i;
    extent.offset = *rc::gen::inRange<std::uint64_t>(0, kSize);
    extent.length = *rc::gen::inRange<std::uint32_t>(1, kSize - extent.offset + 1);
    extent.record.bytes = *rc::gen::element(0U, 4096U);
    std::fill_n(&expected[extent.offset], extent.length, extent.is_zero() ? nullptr : &extent);
  }
  const auto from = *rc::gen::inRange<std::uint64_t>(0, kSize);
  std::vector<const Extent*> found(expected.data(), &expected[from]);
  for (const Piece& piece : resolve_pieces(extents, kSize, from)) {
    RC_ASSERT(piece.offset == found.size());
    found.insert(found.end(), piece.length, piece.extent);
  }
  const bool same = found == expected;
  RC_ASSERT(same);
}

RC_GTEST_PROP(Manifest, RoundTripsAnyBytes,
              (const std::vector<std::string>& command, const std::string& path,
               std::uint64_t size)) {
  Manifest manifest = small_manifest();
  manifest.processes[0].command = command;
  manifest.processes[0].gpu_memory = {{path, size}};
  manifest.attachments = {{Attachment::Kind::kLog, 7, 1, 0, path + "\\x41\\"}};
  manifest.index_hash = {size, ~size};
  const bool same = parse_manifest(serialize_manifest(manifest), "m") == manifest;
  RC_ASSERT(same);
}

RC_GTEST_PROP(Index, RoundTrips, ()) {
  std::vector<Extent> extents(*rc::gen::inRange(0, 50));
  for (std::uint64_t i = 0; i < extents.size(); ++i) {
    extents[i] = {0,
                  *rc::gen::inRange<std::uint32_t>(1, kChunkBytesMax + 1),
                  *rc::gen::inRange<std::uint64_t>(0, 8 * kMiB),
                  i,
                  {*rc::gen::arbitrary<std::uint64_t>(), i},
                  {0, 4096, 4096 * *rc::gen::inRange<std::uint64_t>(0, 2048)}};
  }
  RC_ASSERT(index_failure(extents).empty());
}

TEST(Manifest, NoticesEveryFlippedByte) {
  const std::string text = serialize_manifest(small_manifest());
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::string flipped = text;
    flipped[i] ^= 1;
    EXPECT_THAT(failure_of([&] { parse_manifest(flipped, "m"); }), testing::StartsWith("4: m"))
        << i;
  }
}

TEST(Manifest, RefusesWhatExceedsTheLimits) {
  const auto failure_with = [](auto change) {
    Manifest manifest = small_manifest();
    change(manifest);
    return failure_of([&] { serialize_manifest(manifest); });
  };
  EXPECT_THAT(failure_with([](Manifest& m) { m.processes.resize(kProcessesMax + 1); }),
              HasSubstr("processes"));
  EXPECT_THAT(failure_with([](Manifest& m) { m.index.bytes = kIndexBytesMax + 1; }),
              HasSubstr("extents"));
  EXPECT_THAT(failure_with([](Manifest& m) { m.packs[0].name = "../p"; }), HasSubstr("name"));
  EXPECT_THAT(failure_of([] { parse_manifest(std::string(kManifestBytesMax + 1, ' '), "m"); }),
              HasSubstr("too big"));
}

TEST(Manifest, IsNotWrittenIfItCouldNotBeRead) {
  Manifest manifest = small_manifest();
  manifest.processes.push_back({.pid = 7, .stop_signal = -1});
  EXPECT_THROW(serialize_manifest(manifest), std::range_error);
}

TEST(Index, RefusesEntriesThatPointOutside) {
  const Extent good{0, 100, 0, 0, {}, {0, 4096, 0}};
  EXPECT_EQ(index_failure({good}), "");
  std::vector<Extent> bad(8, good);
  bad[0].stream = 1;
  bad[1].length = kChunkBytesMax + 1;
  bad[2].offset = ~std::uint64_t{0} - 10;
  bad[3].sequence = 1;
  bad[4].record.pack = 1;
  bad[5].record.offset = 8 * kMiB;
  bad[6].record.bytes = 4 * kMiB;
  bad[7].record.offset = 1;
  for (const Extent& extent : bad) EXPECT_THAT(index_failure({extent}), HasSubstr("entry 0"));
}

}  // namespace
}  // namespace ckpt
