#include "core/pipeline/forwarder.h"

#include <gmock/gmock.h>

#include "tests/support/streams.h"

namespace ckpt {
namespace {

// Many more than there are buffers.
constexpr std::size_t kChunks = 140;
constexpr std::size_t kChunkBytes = 20'000;

class MemorySpool final : public SnapshotSink {
 public:
  void write(Bytes record, Done done) override { pack_.write(record, std::move(done)); }
  bool is_immediate() const override { return true; }
  std::unique_ptr<RecordSource> read_back() override { return std::make_unique<Reader>(pack_); }
  void commit(Manifest& /*manifest*/, std::span<const Extent> /*extents*/) override {}

 private:
  struct Reader final : RecordSource {
    explicit Reader(MemoryPack& source) : pack(source) {}
    void read(RecordLocation location, MutableBytes into, Done done) override {
      pack.read(location, into, std::move(done));
    }
    bool is_immediate() const override { return true; }
    std::string pack_name(std::uint32_t /*pack*/) const override { return "the spool"; }
    MemoryPack& pack;
  };

  MemoryPack pack_;
};

/// Finishes no write, and perhaps no reuse(), until it is unblocked.
struct BlockedSink : MemoryPack {
  void write(Bytes record, RecordSink::Done done) override {
    later.post([this, record, done = std::move(done)] {
      gate.wait();
      MemoryPack::write(record, done);
    });
  }
  void look_ahead(Hash /*hash*/, std::uint32_t /*length*/) override { ++hints; }
  std::optional<RecordLocation> reuse(Hash /*hash*/, std::uint32_t /*length*/) override {
    if (blocks_reuse) gate.wait();
    return {};
  }

  bool blocks_reuse = false;
  std::atomic<std::size_t> hints = 0;
  std::promise<void> unblock;
  std::shared_future<void> gate = unblock.get_future();
  WorkerPool later{1};
};

class ForwarderTest : public PipelineTest {
 protected:
  Chunk chunk(std::size_t i) const {
    return {0, i * kChunkBytes, i, Bytes(stream_).subspan(i * kChunkBytes, kChunkBytes)};
  }

  const Data stream_ = synthetic(Content::kBf16, kChunks* kChunkBytes);
  MemorySpool spool_;
};

TEST_F(ForwarderTest, StartsOneThreadHoweverManyWorkersThereAre) {
  Pipeline pipeline(monitor_, 16);
  MemoryPack sink;
  const std::size_t before = list_directory("/proc/self/task").size();
  Forwarder forwarder(pipeline, spool_, Compression::kNever, sink, Compression::kAlways);
  for (std::size_t i = 0; i < kChunks; ++i) forwarder.spooling().submit(chunk(i), nullptr);
  forwarder.spooling().drain();
  EXPECT_EQ(forwarder.sending().drain().size(), kChunks);
  EXPECT_LE(list_directory("/proc/self/task").size(), before + 1);
}

TEST_F(ForwarderTest, ABlockedSinkDoesNotHoldUpTheSpool) {
  for (const unsigned threads : {1, 4}) {
    for (const bool blocks_reuse : {false, true}) {
      Pipeline pipeline(monitor_, threads);
      BlockedSink sink;
      sink.blocks_reuse = blocks_reuse;
      Forwarder forwarder(pipeline, spool_, Compression::kNever, sink, Compression::kAlways);
      auto spooled = std::async(std::launch::async, [&] {
        for (std::size_t i = 0; i < kChunks; ++i) {
          forwarder.spooling().submit(chunk(i), nullptr);
          forwarder.spooling().drain();
        }
      });
      EXPECT_TRUE(is_ready(spooled, std::chrono::seconds(20)));
      EXPECT_EQ(sink.hints, kChunks);
      sink.unblock.set_value();
      spooled.get();
      EXPECT_TRUE(load_all(sink, forwarder.sending().drain(), stream_.size()) == stream_);
    }
  }
}

TEST_F(ForwarderTest, ChunksThatSkipTheSpoolShareTheBuffersWithoutDeadlock) {
  for (const unsigned threads : {1, 4, 32}) {
    Pipeline pipeline(monitor_, threads);
    SlowPack sink;
    Forwarder forwarder(pipeline, spool_, Compression::kNever, sink, Compression::kAlways);
    for (std::size_t i = 0; i < 60; ++i) forwarder.spooling().submit(chunk(i), nullptr);
    for (std::size_t i = 60; i < 80; ++i) forwarder.sending().submit(chunk(i), nullptr);
    pipeline.for_each(kChunks - 80,
                      [&](std::size_t i) { forwarder.sending().store(chunk(80 + i)); });
    forwarder.spooling().drain();
    EXPECT_TRUE(load_all(sink, forwarder.sending().drain(), stream_.size()) == stream_);
  }
}

TEST_F(ForwarderTest, AFailedSinkLeavesTheSpoolWhole) {
  SlowPack sink;
  sink.writes_left = 5;
  Forwarder forwarder(pipeline_, spool_, Compression::kNever, sink, Compression::kAlways);
  for (std::size_t i = 0; i < kChunks; ++i) forwarder.spooling().submit(chunk(i), nullptr);
  EXPECT_TRUE(load_all(*spool_.read_back(), forwarder.spooling().drain(), stream_.size()) ==
              stream_);
  EXPECT_THAT(failure_of([&] { forwarder.sending().drain(); }), testing::HasSubstr("No space"));
}

}  // namespace
}  // namespace ckpt
