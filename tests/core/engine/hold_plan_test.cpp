#include "core/engine/device/hold_plan.h"

#include <gtest/gtest.h>

namespace ckpt {
namespace {

constexpr std::uint32_t kChunksEach = 64;  // 128 MiB

ChunkTable table_of(std::uint32_t allocations) {
  ChunkTable table;
  for (std::uint32_t i = 0; i < allocations; ++i)
    table.allocations.push_back({0, i * kChunksEach, kChunksEach, 1});
  for (std::uint32_t i = 0; i < allocations * kChunksEach; ++i)
    table.chunks.push_back({{i, i, 0}, i / kChunksEach, i});
  return table;
}

std::optional<HoldPlan> plan(const ChunkTable& table, std::uint64_t free_bytes,
                             const std::function<bool(std::uint32_t)>& is_new) {
  const tracker::GpuStatus gpu{.free_bytes = free_bytes, .total_bytes = 8 * kGiB};
  return plan_hold(table, {&gpu, 1}, false, is_new);
}

bool always(std::uint32_t /*chunk*/) { return true; }

TEST(HoldPlan, ShadowsOnlyWhatHasNewChunks) {
  const auto made =
      plan(table_of(3), 4 * kGiB, [](std::uint32_t chunk) { return chunk == 70; }).value();
  EXPECT_EQ(made.is_shadowed, (std::vector{false, true, false}));
  EXPECT_TRUE(made.early_chunks.empty());
  EXPECT_EQ(made.late_chunks.size(), 3 * kChunksEach);
}

TEST(HoldPlan, NeverNeedsMoreThanIsFreeOnTheWayBack) {
  const ChunkTable table = table_of(40);
  for (std::uint64_t free_bytes = 200 * kMiB; free_bytes < 8 * kGiB; free_bytes += 100 * kMiB) {
    const HoldPlan made = plan(table, free_bytes, always).value();
    std::uint64_t shadows = 0;
    std::uint32_t next = 0;
    for (const auto [first, count] : made.batches) {
      ASSERT_EQ(first, next);
      EXPECT_LT(shadows + count * table.bytes_of(0), free_bytes);
      for (; next < first + count; ++next)
        shadows += made.is_shadowed[next] ? table.bytes_of(0) : 0;
    }
    EXPECT_EQ(next, 40);
    EXPECT_EQ(made.late_chunks.size() * kChunkBytesMax, shadows);
  }
}

TEST(HoldPlan, ShadowsOnlyWhatRamCannotTake) {
  const ChunkTable table = table_of(3);
  const tracker::GpuStatus gpu{.free_bytes = 4 * kGiB, .total_bytes = 8 * kGiB};
  const auto shadowed_with = [&](std::size_t ram_chunks) {
    return plan_hold(table, {&gpu, 1}, false, always, ram_chunks).value().is_shadowed;
  };
  EXPECT_EQ(shadowed_with(kChunksEach + 1), (std::vector{false, true, true}));
  EXPECT_EQ(shadowed_with(std::size_t{3} * kChunksEach), (std::vector{false, false, false}));
}

TEST(HoldPlan, SendsARepeatWhereItsOriginalGoes) {
  ChunkTable table = table_of(2);
  table.chunks[100].original = 3;
  const auto made = plan(table, 256 * kMiB, [](std::uint32_t chunk) { return chunk == 3; }).value();
  EXPECT_EQ(made.early_chunks, (std::vector<std::uint32_t>{3, 100}));
}

TEST(HoldPlan, IsImpossibleWithoutRoomForACopyOrADescriptor) {
  ChunkTable table = table_of(2);
  EXPECT_FALSE(plan(table, 150 * kMiB, always));
  table.allocations[1].can_export = 0;
  EXPECT_FALSE(plan(table, 4 * kGiB, always));
}

}  // namespace
}  // namespace ckpt
