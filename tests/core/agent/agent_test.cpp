#include <gmock/gmock.h>

#include "core/agent/copy_kernel.h"
#include "core/agent/ram_store.h"
#include "core/agent/ring_client.h"
#include "core/base/scope_exit.h"
#include "core/engine/stream/ring_transfer.h"
#include "tests/support/streams.h"

namespace ckpt::agent {
namespace {

TEST(StreamCopy, CopiesExactlyAtAnyAlignment) {
  const Data from = synthetic(Content::kNoise, 10'000);
  for (const std::size_t shift : {0, 1, 63}) {
    for (const std::size_t size : {0, 1, 64, 127, 4097, 9000}) {
      Data to(10'000);
      Data expected = to;
      std::memcpy(&expected[shift], &from[5], size);
      stream_copy(&to[shift], &from[5], size, true);
      EXPECT_EQ(to, expected);
    }
  }
}

class AgentTest : public PipelineTest {
 protected:
  static constexpr std::size_t kCopyBytes = 20'011;  // so that the ring wraps

  AgentTest() { team_.configure(2, {}); }
  ~AgentTest() override { team_.stop(); }

  CopyTeam team_;
};

class RingTest : public AgentTest {
 protected:
  void put_all(Bytes image) {
    for (std::size_t at = 0; at < image.size(); at += kCopyBytes) {
      client_.put(at, &image[at], std::min(kCopyBytes, image.size() - at));
    }
  }

  std::shared_ptr<Mapping> memory_ = std::make_shared<Mapping>(Mapping::anonymous(Ring::kBytes));
  Ring& ring_ = ring_in(*memory_);
  RingClient client_{ring_, team_};
  SlowPack pack_;
};

TEST_F(RingTest, ASecondDrainFinishesWhatTheFirstCouldNot) {
  const Data& image = mixed_stream();
  auto driver = std::async(std::launch::async, [&] { put_all(image); });
  pack_.writes_left = 30;
  {
    ChunkStore store(pipeline_, pack_, Compression::kNever);
    RingDrain drain(memory_, store, 0);
    while (failure_of([&] { drain.throw_if_failed(); }).empty()) std::this_thread::yield();
  }
  const std::uint64_t safe = ring_.released;
  EXPECT_LE(safe, 30U);

  pack_.writes_left = 1000;
  ChunkStore store(pipeline_, pack_, Compression::kAlways);
  RingDrain drain(memory_, store, 0);
  driver.get();
  while (!drain.is_drained()) drain.throw_if_failed();
  const Data& rest = load_all(pack_, store.drain(), image.size());
  EXPECT_TRUE(std::equal(&image[safe * kCopyBytes], &image.back(), &rest[safe * kCopyBytes]));
}

TEST_F(RingTest, FeedsReadsInAnyOrderThoughTheFeederKeepsChanging) {
  const Data& image = mixed_stream();
  const std::vector<Extent> extents = store_all(pack_, image, kCopyBytes);
  auto driver = std::async(std::launch::async, [&] {
    std::minstd_rand random(7);
    std::size_t at = 0;
    for (int i = 0; i < 150; ++i) {
      if (i % 10 == 0 || at == image.size()) at = random() % image.size();
      Data got(std::min<std::size_t>(1 + random() % 200'000, image.size() - at));
      client_.get(at, got.data(), got.size());
      EXPECT_EQ(std::memcmp(got.data(), &image[at], got.size()), 0) << at;
      at += got.size();
    }
  });
  for (Duration life(5); !is_ready(driver); life += Duration(5)) {
    RingFeed feed(pipeline_, pack_, extents, image.size(), 0);
    feed.start(memory_);
    is_ready(driver, life);
    feed.throw_if_failed();
  }
}

TEST_F(RingTest, AChunkThatReachesBeyondItsSlotIsNotRead) {
  ring_.captured[0].length = kChunkBytesMax + 1;
  ring_.published = 1;
  ChunkStore store(pipeline_, pack_, Compression::kNever);
  RingDrain drain(memory_, store, 0);
  std::string failure;
  while (failure.empty()) failure = failure_of([&] { drain.throw_if_failed(); });
  EXPECT_THAT(failure, testing::HasSubstr("overwritten"));
  EXPECT_EQ(ring_.released, 0U);
}

TEST_F(AgentTest, AKeptBufferShowsNothingOfItsLastCheckpoint) {
  RamStore store;
  const ScopeExit free([&] { store.free_all(); });
  const Data noise = synthetic(Content::kNoise, 3 * kMiB);
  const Data zeros(3 * kMiB);
  // It grows, shrinks, and is overwritten backwards with zeros.
  for (const std::size_t parts : {2, 4, 3}) {
    std::byte* image = store.map(parts * noise.size() + 1, 0, {});
    const auto content = [&](std::size_t part) { return (part + parts) % 2 == 0 ? noise : zeros; };
    store.put(team_, image, noise.data(), noise.size());
    for (std::size_t part = 0; part < parts; ++part) {
      store.put(team_, image + part * noise.size(), content(part).data(), noise.size());
    }
    store.finish();
    for (std::size_t part = 0; part < parts; ++part) {
      EXPECT_EQ(std::memcmp(image + part * noise.size(), content(part).data(), noise.size()), 0);
    }
    store.unmap(image, parts * noise.size() + 1, true);
    EXPECT_GT(store.kept_bytes(), parts * noise.size());
  }
}

}  // namespace
}  // namespace ckpt::agent
