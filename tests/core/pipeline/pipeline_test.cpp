#include <gmock/gmock.h>

#include "core/pipeline/repeated_records.h"
#include "tests/support/streams.h"

namespace ckpt {
namespace {

using std::chrono::microseconds;
using testing::HasSubstr;

TEST_F(PipelineTest, RoundTripsThroughAnImmediateAndASlowPack) {
  MemoryPack immediate;
  SlowPack slow;
  const Data& stream = mixed_stream();
  for (MemoryPack* pack : {&immediate, static_cast<MemoryPack*>(&slow)}) {
    EXPECT_TRUE(load_all(*pack, store_all(*pack, stream), stream.size()) == stream);
  }
}

TEST_F(PipelineTest, ReportsTheSinksFailureAndWhichChunksAreSafe) {
  SlowPack pack;
  pack.writes_left = 5;
  std::atomic<int> written = 0;
  std::atomic<int> dropped = 0;
  ChunkStore store(pipeline_, pack, Compression::kNever);
  for (std::uint64_t i = 0; i < 100; ++i) {
    store.submit({0, i, i, Bytes(mixed_stream()).subspan(i, 1000)},
                 [&](bool safe) { ++(safe ? written : dropped); });
  }
  EXPECT_THAT(failure_of([&] { store.drain(); }), HasSubstr("No space left"));
  EXPECT_EQ(written, 5);
  EXPECT_EQ(dropped, 95);
}

TEST_F(PipelineTest, DeliversNothingOfOrAfterADamagedChunk) {
  SlowPack pack;
  const Data& stream = mixed_stream();
  const std::vector<Extent> extents = store_all(pack, stream);
  pack.damaged_offset = extents[20].record.offset;
  EXPECT_THAT(failure_of([&] { load_all(pack, extents, stream.size()); }),
              HasSubstr("4: the pack"));
  EXPECT_LE(loaded_.size(), extents[20].offset);
  EXPECT_TRUE(std::equal(loaded_.begin(), loaded_.end(), stream.begin()));
}

TEST_F(PipelineTest, AStalledSinkHoldsTheWorkersBack) {
  struct StalledSink : MemoryPack {
    void write(Bytes record, RecordSink::Done done) override {
      ++accepted;
      later.post([this, record, done = std::move(done)] {
        gate.wait();
        MemoryPack::write(record, done);
      });
    }
    std::promise<void> open;
    std::shared_future<void> gate = open.get_future();
    std::atomic<std::size_t> accepted = 0;
    WorkerPool later{1};
  } sink;
  auto stored =
      std::async(std::launch::async, [&] { return store_all(sink, mixed_stream(), 20'000); });
  const std::size_t buffers = pipeline_.records().memory().size() / kRecordBytesMax;
  while (sink.accepted < buffers) std::this_thread::yield();
  std::this_thread::sleep_for(Duration(50));
  EXPECT_EQ(sink.accepted, buffers);
  sink.open.set_value();
  EXPECT_EQ(stored.get().size(), 141U);
}

TEST_F(PipelineTest, ReadsThatCompleteAtOnceDoNotNest) {
  struct MixedPack : MemoryPack {
    void read(RecordLocation location, MutableBytes into, RecordSource::Done done) override {
      thread_local int depth = 0;
      nested = nested || ++depth > 1;
      MemoryPack::read(location, into, done);
      --depth;
    }
    bool is_immediate() const override { return false; }
    std::atomic<bool> nested = false;
  } pack;
  const Data& stream = mixed_stream();
  EXPECT_TRUE(load_all(pack, store_all(pack, stream), stream.size()) == stream);
  EXPECT_FALSE(pack.nested);
}

TEST_F(PipelineTest, ReadsARepeatedRecordOnceIfThereIsRoomForIt) {
  struct CountingPack : SlowPack {
    void read(RecordLocation location, MutableBytes into, RecordSource::Done done) override {
      ++reads;
      SlowPack::read(location, into, done);
    }
    std::atomic<int> reads = 0;
  };
  const Data pair = synthetic(Content::kNoise, 200'000);
  Data stream;
  for (int i = 0; i < 20; ++i) stream.insert(stream.end(), pair.begin(), pair.end());
  for (const auto& [room, reads] : {std::pair{kMiB, 2}, {200'000, 21}, {1000, 40}}) {
    auto made = std::make_unique<CountingPack>();
    const CountingPack& pack = *made;
    StoredChunks chunks{store_all(*made, stream, 100'000), std::move(made)};
    keep_repeated_records(chunks, std::vector<StreamInfo>(1), room);
    EXPECT_TRUE(load_all(*chunks.records, chunks.extents, stream.size()) == stream);
    EXPECT_EQ(pack.reads, reads);
  }
}

// Whether it would compress the next chunk, with the sink idle and more chunks waiting.
bool compresses_after(microseconds per_encode, microseconds per_write) {
  CompressionGovernor governor(4);
  Clock::time_point now;
  for (int i = 0; i < 50; ++i) {
    governor.on_compressed(kMiB, per_encode);
    governor.on_sent(kMiB, now);
    governor.on_written(kMiB, now += per_write);
  }
  const bool decision = governor.should_compress(true);
  EXPECT_TRUE(governor.should_compress(false));
  governor.on_sent(32 * kMiB, now);
  EXPECT_TRUE(governor.should_compress(true));
  return decision;
}

TEST(CompressionGovernor, StoresRawOnlyWhileTheSinkWaitsForTheCodec) {
  EXPECT_TRUE(compresses_after(microseconds(2000), microseconds(1000)));
  EXPECT_FALSE(compresses_after(microseconds(2000), microseconds(100)));
}

}  // namespace
}  // namespace ckpt
