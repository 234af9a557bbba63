// The arbiter with tenants that are only numbers, on a clock of the test's.

#include "core/policy/arbiter/arbiter.h"

#include <gtest/gtest.h>

#include <random>

#include "core/os/unix_socket.h"
#include "core/tracker/message.h"

namespace ckpt {
namespace {

using namespace std::chrono_literals;
using parking::Answer;
using parking::Order;
using parking::Want;

constexpr std::uint64_t kCardBytes = 80 * kGiB;
constexpr std::uint64_t kBytesPerTick = 200 * kMiB;
constexpr Duration kTick(5);

struct Model {
  Model(std::uint64_t job, std::int64_t priority, Duration idle) {
    auto [ours, theirs] = make_socket_pair(SOCK_SEQPACKET | SOCK_NONBLOCK);
    socket = std::move(ours);
    link = std::make_shared<TenantLink>(std::move(theirs));
    report.terms = {.job = job, .priority = priority};
    report.terms.idle_ms = idle.count();
  }

  parking::GpuShare& gpu() { return report.condition.gpus[0]; }

  // Carries its order out by a tick's worth.
  void obey(std::uint64_t& free) {
    std::vector<UniqueFd> none;
    const bool is_waiting = order && order->kind == Order::Kind::kGrant && order->is_final == 0;
    if (Order next; (!order || is_waiting) && tracker::receive_message(socket.get(), next, none))
      order = next;
    if (!order) return;
    report.order = order->number;
    report.answer = Answer::kDone;
    if (order->kind == Order::Kind::kPark && refuses) {
      report.answer = Answer::kFailed;
    } else if (order->kind == Order::Kind::kPark) {
      order->bytes[0] = std::min(order->bytes[0], gpu().movable_bytes);
      const std::uint64_t bytes = std::min(order->bytes[0], kBytesPerTick);
      gpu().movable_bytes -= bytes;
      gpu().parked_bytes += bytes;
      free += bytes;
      if ((order->bytes[0] -= bytes) > 0) report.answer = Answer::kUnderWay;
    } else if (order->kind == Order::Kind::kGrant) {
      const std::uint64_t bytes = std::min({gpu().parked_bytes, free, kBytesPerTick});
      gpu().movable_bytes += bytes;
      gpu().parked_bytes -= bytes;
      free -= bytes;
      if (gpu().parked_bytes > 0) report.answer = Answer::kUnderWay;
      if (gpu().parked_bytes == 0 && order->is_final != 0) {
        ASSERT_LE(gpu().wanted_bytes, free);
        free -= gpu().wanted_bytes;
        gpu().movable_bytes += std::exchange(gpu().wanted_bytes, 0);
      }
    } else if (order->kind == Order::Kind::kRefuse) {
      gpu().wanted_bytes = 0;
      ++refusals;
    }
    if (report.answer != Answer::kUnderWay) order.reset();
  }

  void tick(std::uint64_t& free) {
    if (is_silent) return;
    obey(free);
    parking::Condition& condition = report.condition;
    const bool is_parked = gpu().parked_bytes > 0;
    condition.want = gpu().wanted_bytes > 0  ? Want::kRoom
                     : is_parked && has_work ? Want::kWake
                                             : Want::kNothing;
    condition.is_busy = has_work && condition.want == Want::kNothing ? 1 : 0;
    condition.idle_ms = condition.is_busy != 0 ? 0 : condition.idle_ms + kTick.count();
    worked += condition.is_busy * kTick;
    waiting = has_work && condition.is_busy == 0 ? waiting + kTick : Duration(0);
    longest_wait = std::max(longest_wait, waiting);
    gpu().free_bytes = free;
    tracker::send_message(socket.get(), report);
  }

  UniqueFd socket;
  std::shared_ptr<TenantLink> link;
  parking::Report report;
  std::optional<Order> order;
  bool has_work = false;
  bool refuses = false;
  bool is_silent = false;
  int refusals = 0;
  Duration worked{}, waiting{}, longest_wait{};
};

class SharedCard : public testing::Test {
 protected:
  Model& add(std::uint64_t gibibytes, bool has_work, std::int64_t priority = 0) {
    Model& model = models.emplace_back(models.size() + 1, priority, parked_after);
    model.gpu().wanted_bytes = gibibytes * kGiB;
    model.has_work = has_work;
    model.tick(free);
    model.link->receive(now);
    arbiter.admit(model.link, now);
    return model;
  }

  void run(Duration time) {
    for (const Clock::time_point end = now + time; now < end; now += kTick) {
      for (Model& model : models) {
        model.tick(free);
        model.link->receive(now);
      }
      arbiter.advance(now);
    }
  }

  Clock::time_point now{24h};
  Arbiter arbiter{now};
  std::uint64_t free = kCardBytes - 1;
  Duration parked_after{};
  std::list<Model> models;
};

TEST_F(SharedCard, OnlyTheShortfallIsTakenAndFromTheLongestIdle) {
  Model& oldest = add(30, false);
  run(1s);
  Model& newer = add(30, false);
  run(1s);
  add(25, true);
  run(2s);
  EXPECT_GE(oldest.gpu().parked_bytes, 5 * kGiB);
  EXPECT_LE(oldest.gpu().parked_bytes, 5 * kGiB + 32 * kMiB);
  EXPECT_EQ(newer.gpu().parked_bytes, 0);
}

TEST_F(SharedCard, BusyJobsTakeFairTurnsAndSwapLessThanATenthOfTheTime) {
  constexpr Duration kTime = 150s;
  for (int job = 0; job < 3; ++job) add(50, true);
  run(kTime);
  Duration total{};
  for (const Model& model : models) {
    EXPECT_GT(model.worked, kTime / 5);
    total += model.worked;
  }
  EXPECT_GT(total, kTime * 9 / 10);
}

TEST_F(SharedCard, AHigherPriorityGoesFirstAtOnceAndKeepsTheGpu) {
  Model& low = add(50, true, -1);
  run(100ms);
  Model& high = add(50, true);
  const Duration before = low.worked;
  run(30s);
  EXPECT_LT(high.longest_wait, 700ms);
  EXPECT_LT(low.worked - before, 50ms);
  high.has_work = false;
  run(10s);
  EXPECT_GT(low.worked - before, 1s);
}

TEST_F(SharedCard, AJobThatGrowsDoesNotWaitASliceForEachAllocation) {
  add(70, true);
  run(2s);
  Model& loading = add(12, true);
  for (int step = 0; step < 40; ++step) {
    run(100ms);
    ASSERT_EQ(loading.gpu().wanted_bytes, 0) << step;
    loading.gpu().wanted_bytes = kGiB;
  }
}

class ServersInTurn : public SharedCard, public testing::WithParamInterface<int> {
 protected:
  // Returns for how long it has waited.
  Duration ask(Model& server) {
    server.longest_wait = {};
    server.has_work = true;
    const Duration before = server.worked;
    while (server.worked == before && server.waiting < 1min) run(kTick);
    server.has_work = false;
    return server.longest_wait;
  }
};

// Its rests while it loads teach the arbiter to wait for it.
TEST_P(ServersInTurn, AreSwappedAtOnceSoonAfterOneHasLoaded) {
  parked_after = std::chrono::seconds(GetParam());
  Model& loading = add(70, true);
  Model& other = add(70, true);
  for (const Duration rest : {30ms, 100ms, 400ms, 1400ms}) {
    ask(loading);
    run(rest);
    ask(loading);
  }
  other.has_work = false;
  for (int round = 0; round < 4; ++round) {
    ask(other);
    ask(loading);
  }
  run(100ms);
  // The moves take up to 2 s, and a wait for its idle time to pass would add as much again.
  EXPECT_LT(ask(other), 2500ms);
}

INSTANTIATE_TEST_SUITE_P(IdleSeconds, ServersInTurn, testing::Values(0, 2));

TEST_F(SharedCard, WhatCannotBeFreedIsRefused) {
  add(50, false).refuses = true;
  run(1s);
  const Model& asker = add(50, true);
  run(1s);
  EXPECT_EQ(asker.refusals, 1);
}

TEST_F(SharedCard, AJobThatFallsSilentBlocksNobodyForEver) {
  add(50, false);
  Model& silent = add(10, false);
  run(1s);
  silent.gpu().wanted_bytes = 40 * kGiB;
  run(kTick);
  silent.is_silent = true;
  const Model& fitting = add(60, true);
  run(20s);
  EXPECT_GT(fitting.worked, 1s);
  const Model& needs_all = add(75, true);
  run(100s);
  EXPECT_EQ(needs_all.refusals, 1);
}

class RandomJobs : public SharedCard, public testing::WithParamInterface<unsigned> {};

TEST_P(RandomJobs, NoneStarvesOrIsRefused) {
  std::mt19937 random(GetParam());
  for (int job = 0; job < 5; ++job) add(5 + random() % 60, true);
  for (int round = 0; round < 120; ++round) {
    run(Duration(random() % 1000));
    Model& model = *std::next(models.begin(), static_cast<int>(random() % models.size()));
    if (model.waiting == Duration(0)) model.has_work = !model.has_work;
  }
  // Each of the others may have a swap of 1.6 s, and a slice.
  for (const Model& model : models) {
    EXPECT_LT(model.longest_wait, 4 * 13 * 1700ms);
    EXPECT_EQ(model.refusals, 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomJobs, testing::Range(0U, 3U));

}  // namespace
}  // namespace ckpt
