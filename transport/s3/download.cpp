#include "transport/s3/download.h"

#include <algorithm>
#include <set>

#include "core/base/mapping_pool.h"
#include "core/format/index.h"
#include "core/store/index_buffer.h"

namespace ckpt::s3 {
namespace {

// The first blocks are all asked for at once, and a connection is slow. They grow by this share of
// what lies before them, so that they arrive one after another, and the first arrives soon.
constexpr std::uint64_t kGrowthDivisor = 16;
// Reading over a gap of this size takes less time than a request.
constexpr std::uint64_t kGapBytesMax = 512 * kKiB;
// A block that so many reads have not touched is no longer being waited for.
constexpr std::uint64_t kReadsUntilIdle = 512;

// Big blocks waste less time on requests, but every connection needs room for one.
std::uint64_t block_bytes_for(const Bucket& bucket) {
  return std::clamp<std::uint64_t>(bucket.options().memory * 7 / 8 / bucket.connections(),
                                   2 * kRecordBytesMax, 5 * kRecordBytesMax);
}

struct InPackOrder {
  bool operator()(const RecordLocation& a, const RecordLocation& b) const {
    return std::tie(a.pack, a.offset, a.bytes) < std::tie(b.pack, b.offset, b.bytes);
  }
};

// A request takes tens of milliseconds however little it asks for, and readers ask for single
// records. So this fetches blocks of neighbouring records, ahead of each reader, in the order in
// which the index first needs them. A block goes once all its records have been read. One that is
// needed again after that gets a request of its own, so no order of reads multiplies the traffic.
class Download final : public RecordSource {
 public:
  Download(Folder folder, const Manifest& manifest, std::span<const Extent> extents)
      : folder_(std::move(folder)),
        manifest_{.packs = manifest.packs, .index = manifest.index},
        block_bytes_(block_bytes_for(folder_.bucket())),
        capacity_(std::max<std::size_t>(4, folder_.bucket().options().memory / block_bytes_)) {
    plan(extents, manifest.streams);
  }
  ~Download() override { is_closing_ = true; }

  void read(RecordLocation location, MutableBytes into, Done done) override {
    std::unique_lock lock(mutex_);
    Block* block = note_read(location);
    if (block != nullptr && block->state == State::kLoaded) {
      const MappingPool::Buffer buffer = block->buffer;
      release_if_spent(*block);
      lock.unlock();
      std::memcpy(into.data(), &buffer->bytes()[location.offset - block->begin], into.size());
      return done(nullptr);
    }
    if (block != nullptr && block->state == State::kLoading)
      return block->readers.push_back({location.offset, into, std::move(done)});
    folder_.bucket().start(requests_,
                           [=, this] { done(fetch(location.pack, location.offset, into)); });
  }

  bool is_immediate() const override { return false; }
  std::string pack_name(std::uint32_t pack) const override {
    return folder_.address() + "/" + manifest_.packs.at(pack).name;
  }

 private:
  enum class State { kUntouched, kLoading, kLoaded, kGone };

  struct Reader {
    std::uint64_t offset = 0;
    MutableBytes into;
    Done done;
  };

  struct Block {
    std::uint32_t pack = 0;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
    std::size_t unread = 0;
    std::optional<std::size_t> turn;  // its place in order_
    State state = State::kUntouched;
    std::uint64_t last_use = 0;
    MappingPool::Buffer buffer;
    std::vector<Reader> readers;
  };

  struct Record {
    std::size_t block = 0;
    std::uint64_t needed_before = 0;  // bytes
    StreamKind kind = StreamKind::kCriuFile;
    bool was_read = false;
  };

  void plan(std::span<const Extent> extents, const std::vector<StreamInfo>& streams) {
    std::uint64_t needed = 0;
    for (const Extent& extent : extents) {
      const Record record{.needed_before = needed, .kind = streams.at(extent.stream).kind};
      if (extent.is_zero() || !records_.try_emplace(extent.record, record).second) continue;
      needed += extent.record.bytes;
      count_unread(record, 1);
    }
    std::uint64_t block_bytes_max = 0;
    for (auto& [place, record] : records_) {
      const std::uint64_t end = place.offset + place.bytes;
      if (blocks_.empty() || blocks_.back().pack != place.pack ||
          place.offset > blocks_.back().end + kGapBytesMax ||
          end - blocks_.back().begin > block_bytes_max) {
        blocks_.push_back({place.pack, place.offset});
        block_bytes_max =
            std::min(block_bytes_, kRecordBytesMax + record.needed_before / kGrowthDivisor);
      }
      blocks_.back().end = std::max(blocks_.back().end, end);
      ++blocks_.back().unread;
      record.block = blocks_.size() - 1;
    }
    for (const Extent& extent : extents) {
      Block* block = extent.is_zero() ? nullptr : &blocks_[records_.at(extent.record).block];
      if (block == nullptr || block->turn) continue;
      block->turn = order_.size();
      order_.push_back(block);
    }
  }

  // Starts to load the record's block and those that follow it.
  Block* note_read(RecordLocation location) {
    const auto record = records_.find(location);
    if (record == records_.end()) return nullptr;
    Block& block = blocks_[record->second.block];
    block.last_use = ++reads_;
    if (std::exchange(record->second.was_read, true)) return &block;
    --block.unread;
    count_unread(record->second, -1);
    if (block.state == State::kUntouched && make_room(0)) load(block);
    const std::size_t turn = block.turn.value_or(0);
    const std::size_t end = std::min(order_.size(), turn + blocks_ahead());
    for (std::size_t i = turn + 1; i < end; ++i) {
      Block& next = *order_[i];
      next.last_use = reads_;
      if (next.state == State::kUntouched && next.unread > 0 && make_room(kReadsUntilIdle))
        load(next);
    }
    return &block;
  }

  void count_unread(const Record& record, int change) {
    using enum StreamKind;
    // An encrypted one could be of either.
    if (record.kind == kEncrypted || record.kind == kCriuFile) unread_of_criu_ += change;
    if (record.kind == kEncrypted || record.kind == kGpuImage || record.kind == kDeviceMemory)
      unread_of_gpus_ += change;
  }

  // A restore reads for the GPU and for CRIU at once, and either may stall while the other goes on.
  std::size_t blocks_ahead() const {
    return unread_of_gpus_ > 0 && unread_of_criu_ > 0 ? capacity_ / 2 : capacity_ * 7 / 8;
  }

  bool make_room(std::uint64_t idle_reads) {
    if (held_.size() < capacity_) return true;
    Block* oldest = nullptr;
    for (Block* block : held_) {
      if (block->state == State::kLoaded && reads_ - block->last_use > idle_reads &&
          (oldest == nullptr || block->last_use < oldest->last_use))
        oldest = block;
    }
    if (oldest != nullptr) release(*oldest);
    return oldest != nullptr;
  }

  void release(Block& block) {
    block.state = State::kGone;
    block.buffer.reset();
    held_.erase(&block);
  }

  void release_if_spent(Block& block) {
    if (block.unread == 0) release(block);
  }

  void load(Block& block) {
    block.buffer = buffers_.acquire(block_bytes_);
    block.state = State::kLoading;
    held_.insert(&block);
    folder_.bucket().start(requests_, [this, &block, buffer = block.buffer] {
      const MutableBytes bytes = buffer->bytes().first(block.end - block.begin);
      const std::exception_ptr failure = fetch(block.pack, block.begin, bytes);
      std::unique_lock lock(mutex_);
      const std::vector<Reader> readers = std::exchange(block.readers, {});
      block.state = State::kLoaded;
      failure ? release(block) : release_if_spent(block);
      lock.unlock();
      for (const Reader& reader : readers) {
        if (!failure)
          std::memcpy(reader.into.data(), &bytes[reader.offset - block.begin], reader.into.size());
        reader.done(failure);
      }
    });
  }

  // One failure has taken all its tries, and the requests behind it need not do so again.
  std::exception_ptr fetch(std::uint32_t pack, std::uint64_t offset, MutableBytes into) noexcept {
    try {
      if (is_closing_) return nullptr;
      requests_.throw_if_failed();
      const std::string& name = manifest_.packs.at(pack).name;
      if (folder_.bucket().read(folder_.key_of(name), offset, into,
                                [this] { return is_closing_.load(); }))
        return nullptr;
      throw folder_.loss(manifest_, name + " is missing or cut short");
    } catch (...) {
      requests_.fail(std::current_exception());
      return std::current_exception();
    }
  }

  const Folder folder_;
  const Manifest manifest_;
  const std::uint64_t block_bytes_;
  const std::size_t capacity_;
  MappingPool buffers_;
  std::mutex mutex_;
  std::map<RecordLocation, Record, InPackOrder> records_;
  std::vector<Block> blocks_;
  std::vector<Block*> order_;
  std::set<Block*> held_;
  std::uint64_t reads_ = 0;
  std::int64_t unread_of_gpus_ = 0;  // records
  std::int64_t unread_of_criu_ = 0;
  std::atomic<bool> is_closing_ = false;
  TaskGroup requests_;
};

}  // namespace

Snapshot open_folder(const Folder& folder) {
  Bucket& bucket = folder.bucket();
  std::optional<Folder::Committed> committed;
  Folder::Contents contents;
  bucket.for_each(2, [&](std::size_t i) {
    i == 0 ? void(committed = folder.committed()) : void(contents = folder.contents());
  });
  if (!committed) throw folder.no_snapshot();
  Snapshot snapshot{std::move(committed->manifest), {}};
  const Manifest& manifest = snapshot.manifest;
  // It may have been committed between the two requests.
  if (contents.lack_for(manifest)) contents = folder.contents();
  if (const auto lack = contents.lack_for(manifest)) throw folder.loss(manifest, *lack);

  std::vector<std::byte> index = make_index_buffer(manifest);
  if (index.empty() || !bucket.read(folder.key_of(manifest.index.name), 0, index))
    throw folder.loss(manifest, "its index is missing or cut short");
  snapshot.chunks.extents = parse_index(index, manifest, folder.address());
  snapshot.chunks.records = std::make_unique<Download>(folder, manifest, snapshot.chunks.extents);
  return snapshot;
}

}  // namespace ckpt::s3
