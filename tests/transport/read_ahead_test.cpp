#include <gmock/gmock.h>

#include <random>

#include "core/encryption/encryption.h"
#include "tests/support/minio_server.h"
#include "tests/support/streams.h"
#include "transport/s3/arena.h"
#include "transport/s3/bucket_repository.h"

namespace ckpt::s3 {
namespace {

TEST(Arena, LendsNoByteTwiceAndJoinsWhatComesBack) {
  Arena arena(10);
  std::vector<Arena::Piece> pieces = {arena.take(3), arena.take(3), arena.take(4)};
  EXPECT_EQ(pieces[0]->data() + 3, pieces[1]->data());
  EXPECT_EQ(pieces[1]->data() + 3, pieces[2]->data());
  EXPECT_EQ(arena.take(1), nullptr);
  pieces[0] = pieces[2] = nullptr;
  EXPECT_EQ(arena.take(5), nullptr);
  pieces[1] = nullptr;
  EXPECT_NE(arena.take(10), nullptr);
}

/// Far from the store, a restore is as fast as its requests are few. Each stream here is bigger
/// than the memory for reading ahead.
class ReadAheadTest : public PipelineTest, public testing::WithParamInterface<bool> {
 protected:
  static constexpr std::uint32_t kGpu = 0;
  static constexpr std::uint32_t kCriu = 1;
  static constexpr std::uint32_t kFile = 2;
  static constexpr std::size_t kChunk = 56 * kKiB;
  static constexpr std::size_t kChunks = 1000;  // in each stream
  static constexpr std::size_t kFewRequests = kChunks / 5;

  ReadAheadTest() {
    if (!MinioServer::is_installed()) return;
    const Path directory = MinioServer::shared().make_bucket();
    repository_ = bucket_repository(pipeline_, MinioServer::shared().settings(),
                                    {.name = directory.filename(), .memory = 40 * kMiB}, "");
    if (GetParam()) repository_ = encryption_.around(repository_);
    const auto sink = repository_->create("snap", {});
    Pipeline in_order(monitor_, 1);
    ChunkStore store(in_order, *sink, Compression::kNever);
    for (const std::uint32_t stream : {kGpu, kCriu, kFile}) {
      for (std::size_t i = 0; i < kChunks; ++i)
        store.submit({stream, i * kChunk, i, chunk(stream, i)}, nullptr);
    }
    Manifest manifest{.processes = {{.pid = 1}},
                      .streams = {{StreamKind::kGpuImage, "gpu", 1, kChunks * kChunk},
                                  {StreamKind::kCriuFile, "pages-1.img", 0, kChunks * kChunk},
                                  {StreamKind::kSavedFile, "0", 0, kChunks * kChunk}}};
    sink->commit(manifest, store.drain());
    snapshot_ = repository_->open("snap", Trust::kAnyOwner);
    bytes_before_ = monitor_.gauges().stored_bytes;
    requests_before_ = requests();
  }

  Bytes chunk(std::uint32_t stream, std::size_t i) const {
    return Bytes(noise_).subspan(stream * kChunks + i, kChunk);
  }
  const Extent& extent(std::uint32_t stream, std::size_t i) const {
    return snapshot_.chunks.extents[stream * kChunks + i];
  }
  RecordSource& source() const { return *snapshot_.chunks.records; }

  /// Whether the traffic gets there, without a further read.
  bool traffic_reaches(double least) {
    const auto deadline = Clock::now() + std::chrono::seconds(20);
    while (traffic() < least && Clock::now() < deadline) std::this_thread::sleep_for(Duration(1));
    return traffic() >= least;
  }

  void read(std::uint32_t stream, std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      ASSERT_TRUE(
          std::ranges::equal(pipeline_.read_chunk(source(), extent(stream, i)), chunk(stream, i)));
    }
  }

  std::size_t requests() {
    const std::string trace = monitor_.trace().to_json();
    std::size_t count = 0;
    for (std::size_t at = 0; (at = trace.find("\"get\"", at)) != std::string::npos; ++at) ++count;
    return count - requests_before_;
  }

  /// As a multiple of the size of the GPU's and CRIU's records.
  double traffic() {
    const std::uint64_t size = 2 * kChunks * extent(kGpu, 0).record.bytes;
    return static_cast<double>(monitor_.gauges().stored_bytes - bytes_before_) /
           static_cast<double>(size);
  }

  const Data noise_ = synthetic(Content::kNoise, kChunk + 3 * kChunks);
  Encryption encryption_{pipeline_, Key{1}};
  std::shared_ptr<Repository> repository_;
  Snapshot snapshot_;
  std::uint64_t bytes_before_ = 0;
  std::size_t requests_before_ = 0;
};

INSTANTIATE_TEST_SUITE_P(PlainAndEncrypted, ReadAheadTest, testing::Bool());

TEST_P(ReadAheadTest, AStalledReaderLosesNothingAndHoldsUpNoOther) {
  read(kCriu, 0, 1);
  read(kGpu, 0, 700);
  read(kCriu, 1, kChunks);
  read(kGpu, 700, kChunks);
  EXPECT_LT(requests(), kFewRequests);
  EXPECT_LT(traffic(), 1.1);
}

TEST_P(ReadAheadTest, WhatIsExpectedComesBeforeItIsRead) {
  source().expect({extent(kCriu, 0).record, extent(kGpu, 0).record});
  EXPECT_TRUE(traffic_reaches(0.2));
  EXPECT_LT(traffic(), 0.4);
  read(kGpu, 0, kChunks);
  read(kCriu, 0, kChunks);
  EXPECT_LT(traffic(), 1.1);
}

TEST_P(ReadAheadTest, DetoursDoNotLeadItAstray) {
  constexpr std::size_t kStride = 111;
  std::vector<RecordSource::Detour> detours;
  for (std::size_t i = 0; i < kChunks; i += kStride)
    detours.push_back({extent(kCriu, i).record, true});
  source().as_stored().expect_detours(detours);
  for (std::size_t i = 0; i < kChunks; i += kStride) read(kCriu, i, i + 1);
  EXPECT_EQ(requests(), detours.size());
  EXPECT_LT(traffic(), 0.01);
  read(kCriu, 0, kChunks);
  EXPECT_LT(requests(), kFewRequests);
}

TEST_P(ReadAheadTest, AReaderThatSkipsIsFollowed) {
  read(kGpu, 0, 1);
  read(kGpu, 700, kChunks);
  read(kCriu, 0, kChunks);
  EXPECT_LT(requests(), kFewRequests);
}

TEST_P(ReadAheadTest, FilesThatAreNotNeededGiveUpTheirRoom) {
  read(kFile, 0, 1);
  ASSERT_TRUE(traffic_reaches(0.25));
  read(kGpu, 0, 200);
  // The files have taken 0.3 at most, and those reads 0.1.
  EXPECT_TRUE(traffic_reaches(0.55));
}

TEST_P(ReadAheadTest, NoOrderMultipliesTheTraffic) {
  std::vector<std::size_t> order(2 * kChunks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(testing::UnitTest::GetInstance()->random_seed()));
  pipeline_.for_each(order.size(), [&](std::size_t i) {
    read(order[i] / kChunks, order[i] % kChunks, order[i] % kChunks + 1);
  });
  EXPECT_LT(traffic(), 2.1);
}

}  // namespace
}  // namespace ckpt::s3
