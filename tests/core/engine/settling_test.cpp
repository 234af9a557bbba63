#include "core/engine/device/settling.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "core/tracker/chunk_order.h"

namespace ckpt {
namespace {

// Ranks that always have another launch waiting. A launch takes `work`, which for a collective
// starts only once every rank has made it.
struct Ranks {
  std::vector<int> launched;
  Clock::duration work;
  bool is_collective = true;

  // Returns the time until they were all idle, or a minute.
  Clock::duration settle() {
    const Clock::time_point start{};
    Settling settling(launched.size(), start);
    std::vector<Clock::time_point> busy_until(launched.size(), start + work);
    Clock::time_point now = start;
    for (; !settling.is_over() && now < start + std::chrono::minutes(1); now += kPoll) {
      for (std::size_t rank = 0; rank < launched.size(); ++rank) {
        const bool steps = settling.begin_poll(rank, now);
        if (steps) ++launched[rank];
        if (steps || (is_collective && launched[rank] > std::ranges::min(launched)))
          busy_until[rank] = now + work;
        settling.end_poll(rank, now > busy_until[rank], now);
      }
    }
    return now - start;
  }

  static constexpr std::chrono::microseconds kPoll{200};
};

TEST(Settling, RanksThatAreLevelMakeNoMoreLaunches) {
  Ranks ranks{{5, 5, 5}, Duration(1)};
  EXPECT_LT(ranks.settle(), Duration(2));
  EXPECT_EQ(ranks.launched, std::vector({5, 5, 5}));
}

TEST(Settling, RanksThatAreBehindCatchUp) {
  for (const int work_us : {10, 1'000, 50'000}) {
    for (const auto& launched : {std::vector{1, 0}, {0, 40}, {3, 9, 0, 9, 1, 4, 4, 7}}) {
      Ranks ranks{launched, std::chrono::microseconds(work_us)};
      EXPECT_LT(ranks.settle(), std::chrono::seconds(10)) << work_us;
      EXPECT_EQ(std::ranges::min(ranks.launched), std::ranges::max(ranks.launched)) << work_us;
    }
  }
}

TEST(Settling, ProcessesWithLongKernelsOfTheirOwnStopTakingTurns) {
  for (const int work_ms : {5, 70, 900}) {
    Ranks ranks{{0, 0, 0}, Duration(work_ms), false};
    EXPECT_LT(ranks.settle(), Duration(20 * work_ms)) << work_ms;
  }
}

// The same with one rank on each node. A launch reaches the other nodes after `data_delay`, and a
// vote takes `vote_time`.
struct Nodes {
  std::vector<int> launched;
  Clock::duration data_delay;
  Clock::duration vote_time;

  Clock::duration settle() {
    const Clock::time_point start{};
    std::vector<Settling> nodes(launched.size(), Settling(2, start));
    std::deque<std::pair<Clock::time_point, int>> on_the_way;
    int arrived = std::ranges::min(launched);
    unsigned bits = 0;
    Clock::time_point vote_end = start;
    Clock::time_point now = start;
    for (bool is_over = false; !is_over && now < start + std::chrono::minutes(1);
         now += Ranks::kPoll) {
      on_the_way.emplace_back(now + data_delay, std::ranges::min(launched));
      for (; !on_the_way.empty() && on_the_way.front().first <= now; on_the_way.pop_front())
        arrived = on_the_way.front().second;
      for (std::size_t rank = 0; rank < nodes.size(); ++rank) {
        if (nodes[rank].begin_poll(0, now)) ++launched[rank];
        const bool is_last = launched[rank] == std::ranges::min(launched);
        nodes[rank].end_poll(0, launched[rank] <= arrived || is_last, now);
      }
      if (now < vote_end) continue;
      for (Settling& node : nodes) is_over = now > start && node.end_vote(bits, now);
      bits = ~0U;
      for (Settling& node : nodes) bits &= node.begin_vote(true, now);
      vote_end = now + vote_time;
    }
    return now - start;
  }
};

TEST(Settling, NodesComeLevelThoughTheirNewsIsOld) {
  for (const int data_us : {0, 1'000, 10'000}) {
    for (const int vote_us : {400, 3'000, 30'000}) {
      for (const auto& launched : {std::vector{4, 4}, {1, 0}, {0, 1000}, {3, 9, 0, 9, 1, 4, 7}}) {
        Nodes nodes{launched, std::chrono::microseconds(data_us),
                    std::chrono::microseconds(vote_us)};
        EXPECT_LT(nodes.settle(), std::chrono::seconds(2))
            << data_us << " " << vote_us << " " << launched[1];
        EXPECT_EQ(std::ranges::min(nodes.launched), std::ranges::max(nodes.launched));
      }
    }
  }
}

TEST(ChunkOrder, TakesTheGpusInTurn) {
  std::vector<std::uint32_t> chunks = {0, 1, 2, 10, 11, 20};
  tracker::alternate_gpus(chunks, [](std::uint32_t chunk) { return chunk / 10; });
  EXPECT_EQ(chunks, std::vector<std::uint32_t>({0, 10, 20, 1, 11, 2}));
}

}  // namespace
}  // namespace ckpt
