#include "core/pipeline/write_behind.h"

#include <gmock/gmock.h>

#include <future>
#include <set>

#include "tests/support/streams.h"

namespace ckpt {
namespace {

/// Keeps its records when its writer has gone, and finishes no write while it is shut.
struct Shelf {
  void open() { opener.set_value(); }

  /// The sequence numbers of the chunks that it has.
  std::set<std::uint64_t> chunks() {
    const std::lock_guard lock(mutex);
    std::set<std::uint64_t> all;
    for (const auto& [place, sequence] : records) all.insert(sequence);
    return all;
  }

  MemoryPack pack;
  std::promise<void> opener;
  std::shared_future<void> gate = opener.get_future();
  std::atomic<int> writes_left = 1'000'000;
  std::mutex mutex;
  std::map<RecordLocation, std::uint64_t> records;
  std::size_t most_records = 0;
  std::vector<Extent> committed;
};

class ShelfSink final : public SnapshotSink {
 public:
  explicit ShelfSink(Shelf& shelf) : shelf_(shelf) {}

  void write(Bytes record, Done done) override {
    later_.post([this, record, done = std::move(done)] {
      shelf_.gate.wait();
      if (--shelf_.writes_left < 0)
        return done({}, std::make_exception_ptr(os_error("write", ENOSPC)));
      const RecordLocation location = write_now(shelf_.pack, record);
      std::unique_lock lock(shelf_.mutex);
      shelf_.records[location] = load<RecordHeader>(record).sequence;
      shelf_.most_records = std::max(shelf_.most_records, shelf_.records.size());
      lock.unlock();
      done(location, nullptr);
    });
  }
  void discard(RecordLocation record) noexcept override {
    const std::lock_guard lock(shelf_.mutex);
    shelf_.records.erase(record);
  }
  bool is_immediate() const override { return false; }
  std::unique_ptr<RecordSource> read_back() override { return std::make_unique<Reader>(shelf_); }
  void commit(Manifest& /*manifest*/, std::span<const Extent> extents) override {
    shelf_.committed.assign(extents.begin(), extents.end());
  }

 private:
  struct Reader final : RecordSource {
    explicit Reader(Shelf& source) : shelf(source) {}
    void read(RecordLocation location, MutableBytes into, Done done) override {
      shelf.pack.read(location, into, std::move(done));
    }
    bool is_immediate() const override { return true; }
    std::string pack_name(std::uint32_t /*pack*/) const override { return "the shelf"; }
    Shelf& shelf;
  };

  Shelf& shelf_;
  WorkerPool later_{1};
};

class WriteBehindTest : public PipelineTest {
 protected:
  static constexpr std::size_t kCount = 200;
  static constexpr std::size_t kRecordBytes = 2 * kRecordAlignment;
  static constexpr std::size_t kLength = kRecordBytes - sizeof(RecordHeader);
  static constexpr std::size_t kRoom = 100;

  WriteBehindTest() { spool_.open(); }

  /// Opens the disk once `wanted` chunks are written without it.
  void submit_all(std::size_t wanted) {
    for (std::size_t i = 0; i < kCount; ++i) {
      const Chunk chunk{0, i * kLength, i, Bytes(stream_).subspan(i * kLength, kLength)};
      store_->submit(chunk, [this, i](bool is_written) {
        const std::lock_guard lock(mutex_);
        if (is_written) written_.insert(i);
        more_written_.notify_all();
      });
    }
    std::unique_lock lock(mutex_);
    EXPECT_TRUE(more_written_.wait_for(lock, std::chrono::seconds(30),
                                       [&] { return written_.size() >= wanted; }));
    EXPECT_EQ(written_, spool_.chunks());
    disk_.open();
  }

  void commit() {
    Manifest manifest;
    sink_->commit(manifest, store_->drain());
  }

  const Data stream_ = synthetic(Content::kNoise, kCount* kLength);
  Shelf disk_;
  Shelf spool_;
  std::mutex mutex_;
  std::condition_variable more_written_;
  std::set<std::uint64_t> written_;
  std::unique_ptr<WriteBehind> sink_ =
      std::make_unique<WriteBehind>(pipeline_, std::make_unique<ShelfSink>(disk_),
                                    std::make_unique<ShelfSink>(spool_), kRoom* kRecordBytes);
  std::unique_ptr<ChunkStore> store_ =
      std::make_unique<ChunkStore>(pipeline_, *sink_, Compression::kNever);
};

TEST_F(WriteBehindTest, NoMoreThanFitsWaitsInTheSpoolAndAllReachesTheSink) {
  submit_all(kRoom);
  commit();
  EXPECT_EQ(spool_.most_records, kRoom);
  EXPECT_THAT(spool_.chunks(), testing::IsEmpty());
  EXPECT_EQ(load_all(disk_.pack, disk_.committed, stream_.size()), stream_);
}

TEST_F(WriteBehindTest, AFullSpoolFailsNothing) {
  spool_.writes_left = 10;
  submit_all(10);
  commit();
  EXPECT_EQ(load_all(disk_.pack, disk_.committed, stream_.size()), stream_);
}

TEST_F(WriteBehindTest, NoWrittenRecordIsLostWhenTheSinkFails) {
  disk_.writes_left = kCount - kRoom / 2;
  submit_all(kRoom);
  EXPECT_THAT(failure_of([&] { commit(); }), testing::HasSubstr("No space"));
  store_.reset();
  sink_.reset();
  std::set<std::uint64_t> kept = disk_.chunks();
  kept.merge(spool_.chunks());
  EXPECT_THAT(kept, testing::IsSupersetOf(written_));
  EXPECT_THAT(disk_.committed, testing::IsEmpty());
}

}  // namespace
}  // namespace ckpt
