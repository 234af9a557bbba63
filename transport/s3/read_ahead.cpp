#include "transport/s3/read_ahead.h"

#include <algorithm>
#include <deque>
#include <set>

#include "transport/s3/arena.h"
#include "transport/s3/block_plan.h"

namespace ckpt::s3 {
namespace {

constexpr std::size_t kBlocksAheadMax = 1024;
// A block behind its reader is still awaited for so many reads, as they are a little out of order.
constexpr std::uint64_t kReadsUntilIdle = 64;

// Of the connections and of the memory, the rest is for reads that are out of order.
unsigned connections_ahead(const Bucket& bucket) { return bucket.connections() * 3 / 4; }
std::uint64_t bytes_ahead(std::uint64_t memory) { return memory / 8 * 7; }

// Big blocks waste less time on requests, but every connection needs room for one, and the rest of
// the memory for two.
std::uint64_t block_bytes_for(const Bucket& bucket) {
  const std::uint64_t memory = bucket.options().memory;
  const std::uint64_t usual = std::clamp<std::uint64_t>(
      bytes_ahead(memory) / connections_ahead(bucket), 2 * kRecordBytesMax, 5 * kRecordBytesMax);
  return std::clamp<std::uint64_t>((memory - bytes_ahead(memory)) / 2, kRecordBytesMax, usual);
}

class ReadAhead final : public RecordSource {
 public:
  ReadAhead(Folder folder, const Manifest& manifest, std::span<const Extent> extents)
      : folder_(std::move(folder)),
        manifest_{.packs = manifest.packs, .index = manifest.index},
        block_bytes_(block_bytes_for(folder_.bucket())),
        memory_(std::max(8 * block_bytes_, folder_.bucket().options().memory)),
        room_ahead_(bytes_ahead(memory_.size())) {
    describe(extents, manifest.streams);
  }
  ~ReadAhead() override { is_closing_ = true; }

  void describe(std::span<const Extent> extents, std::span<const StreamInfo> streams) override {
    requests_.wait();
    held_.clear();
    blocks_.clear();
    read_.clear();
    busy_.clear();
    last_read_of_files_ = 0;
    BlockPlan plan(extents, streams, block_bytes_);
    block_of_ = std::move(plan.block_of);
    readers_.assign(plan.readers, {});
    for (const BlockPlan::Block& planned : plan.blocks) {
      Reader& reader = readers_[planned.reader];
      if (reader.bytes_left == 0) reader.position = blocks_.size();
      reader.bytes_left += planned.bytes();
      blocks_.push_back({planned, planned.records});
    }
  }

  // What is asked for now arrives during a restore's checks.
  void expect(std::vector<RecordLocation>&& records) override {
    const std::lock_guard lock(mutex_);
    for (const RecordLocation& record : records) busy_.insert(block_of(record).reader);
    std::uint64_t room = room_ahead_ / 4;
    for (Block& block : blocks_) {
      if (block.is_urgent && block.bytes() <= room && load(block)) room -= block.bytes();
    }
    look_ahead();
  }

  void expect_detours(std::span<const Detour> detours) override {
    const std::lock_guard lock(mutex_);
    std::uint64_t room = memory_.size() - room_ahead_;
    for (const auto& [record, is_read_again] : detours) {
      Block& usual = block_of(record);
      if (record.bytes > room) break;
      if (detour_of_.contains(record)) continue;
      Block& block = detours_.emplace_back(
          Block{{record.pack, record.offset, record.offset + record.bytes, 1, usual.reader}, 1});
      if (!load(block)) break;
      held_.erase(&block);  // it is never idle
      room -= record.bytes;
      detour_of_.emplace(record, &block);
      if (is_read_again) continue;
      count_read(usual, record);
      if (usual.state == State::kLoaded) release_if_spent(usual);
    }
  }

  void read(RecordLocation location, MutableBytes into, Done done) override {
    std::unique_lock lock(mutex_);
    Block* block = note_read(location);
    if (block != nullptr && block->state == State::kLoaded) {
      const Arena::Piece buffer = block->buffer;
      release_if_spent(*block);
      lock.unlock();
      std::memcpy(into.data(), &(*buffer)[location.offset - block->begin], into.size());
      return done(nullptr);
    }
    if (block != nullptr && block->state == State::kLoading)
      return block->waiting.push_back({location.offset, into, std::move(done)});
    folder_.bucket().start(requests_,
                           [=, this] { done(fetch(location.pack, location.offset, into)); });
  }

  bool is_immediate() const override { return false; }
  std::string pack_name(std::uint32_t pack) const override {
    return folder_.address() + "/" + manifest_.packs.at(pack).name;
  }

 private:
  enum class State { kUntouched, kLoading, kLoaded, kGone };

  struct Waiting {
    std::uint64_t offset = 0;
    MutableBytes into;
    Done done;
  };

  struct Block : BlockPlan::Block {
    std::size_t unread = 0;  // records
    State state = State::kUntouched;
    std::uint64_t last_wanted = 0;  // by its reader's count of reads
    Arena::Piece buffer;
    std::vector<Waiting> waiting;
  };

  struct Reader {
    std::size_t position = 0;      // in blocks_
    std::uint64_t bytes_left = 0;  // in blocks with unread records
    std::uint64_t reads = 0;
  };

  Block& block_of(RecordLocation record) { return blocks_[block_of_.at(record)]; }

  // Starts to load the record's block and those that follow it.
  Block* note_read(RecordLocation record) {
    if (const auto detour = detour_of_.extract(record)) {
      detour.mapped()->unread = 0;
      return detour.mapped();
    }
    const auto found = block_of_.find(record);
    if (found == block_of_.end()) return nullptr;
    Block& block = blocks_[found->second];
    if (!count_read(block, record)) return &block;
    Reader& reader = readers_[block.reader];
    const bool has_begun = reader.bytes_left > 0 && busy_.insert(block.reader).second;
    const bool has_moved =
        !block.is_urgent && std::exchange(reader.position, found->second) != found->second;
    load(block);
    if (has_begun || has_moved) look_ahead();
    return &block;
  }

  // False if it was read before.
  bool count_read(Block& block, RecordLocation record) {
    Reader& reader = readers_[block.reader];
    block.last_wanted = ++reader.reads;
    age_files(block.reader);
    if (!read_.insert(record).second) return false;
    if (--block.unread == 0 && (reader.bytes_left -= block.bytes()) == 0) busy_.erase(block.reader);
    return true;
  }

  // Their reader does not stall, but may stop anywhere for good. So the others' reads count for it.
  void age_files(std::size_t reader) {
    std::uint64_t& now = readers_[BlockPlan::kOfFiles].reads;
    if (reader == BlockPlan::kOfFiles) {
      last_read_of_files_ = now;
    } else if (++now - last_read_of_files_ > kReadsUntilIdle) {
      busy_.erase(BlockPlan::kOfFiles);
    }
  }

  // Any reader may stall while the others go on, so each has its part of the room. What one does
  // not need goes to the others.
  void look_ahead() {
    std::vector<std::size_t> readers(busy_.begin(), busy_.end());
    std::ranges::sort(readers, {}, [this](std::size_t one) { return readers_[one].bytes_left; });
    std::uint64_t room = room_ahead_;
    for (std::size_t i = 0; i < readers.size(); ++i) {
      const std::uint64_t share = room / (readers.size() - i);
      look_ahead(readers[i], share);
      room -= std::min(share, readers_[readers[i]].bytes_left);
    }
  }

  void look_ahead(std::size_t reader, std::uint64_t share) {
    const std::size_t position = readers_[reader].position;
    for (std::size_t i = position; i < std::min(blocks_.size(), position + kBlocksAheadMax); ++i) {
      Block& block = blocks_[i];
      // Only one that reads alone, as in a copy, goes on to the next reader's blocks.
      const bool may_go_on = busy_.size() == 1 && block.reader != BlockPlan::kOfFiles;
      if (block.unread == 0 || (block.reader != reader && !may_go_on)) continue;
      block.last_wanted = readers_[block.reader].reads;
      const bool goes_on = block.bytes() <= share &&
                           (block.state != State::kUntouched ||
                            (loading_ < connections_ahead(folder_.bucket()) && load(block)));
      share = goes_on ? share - block.bytes() : 0;
    }
  }

  bool release_an_idle_block() {
    const auto idle = std::ranges::find_if(held_, [this](const Block* block) {
      const Reader& reader = readers_[block->reader];
      const auto turn = static_cast<std::size_t>(block - blocks_.data());
      const bool is_ahead = busy_.contains(block->reader) && turn >= reader.position &&
                            turn < reader.position + kBlocksAheadMax;
      return block->state == State::kLoaded && !is_ahead &&
             reader.reads - block->last_wanted > kReadsUntilIdle;
    });
    if (idle == held_.end()) return false;
    release(**idle);
    return true;
  }

  void release(Block& block) {
    block.state = State::kGone;
    block.buffer.reset();
    held_.erase(&block);
  }

  void release_if_spent(Block& block) {
    if (block.unread == 0) release(block);
  }

  // False if that has been done before, or there is no room.
  bool load(Block& block) {
    if (block.state != State::kUntouched) return false;
    while (!(block.buffer = memory_.take(block.bytes()))) {
      if (!release_an_idle_block()) return false;
    }
    block.state = State::kLoading;
    block.last_wanted = readers_[block.reader].reads;
    held_.insert(&block);
    ++loading_;
    folder_.bucket().start(requests_, [this, &block, buffer = block.buffer] {
      finish_loading(block, *buffer, fetch(block.pack, block.begin, *buffer));
    });
    return true;
  }

  void finish_loading(Block& block, Bytes bytes, const std::exception_ptr& failure) {
    std::unique_lock lock(mutex_);
    const std::vector<Waiting> waiting = std::exchange(block.waiting, {});
    block.state = State::kLoaded;
    --loading_;
    failure ? release(block) : release_if_spent(block);
    lock.unlock();
    for (const auto& [offset, into, done] : waiting) {
      if (!failure) std::memcpy(into.data(), &bytes[offset - block.begin], into.size());
      done(failure);
    }
    lock.lock();
    if (!failure && !is_closing_) look_ahead();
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
  Arena memory_;
  const std::uint64_t room_ahead_;
  std::mutex mutex_;
  std::vector<Block> blocks_;
  std::map<RecordLocation, std::size_t> block_of_;
  std::deque<Block> detours_;
  std::map<RecordLocation, Block*> detour_of_;  // until it is read
  std::set<RecordLocation> read_;
  std::vector<Reader> readers_;
  std::set<std::size_t> busy_;  // the readers that have begun and not finished
  std::set<Block*> held_;       // of blocks_
  std::uint64_t last_read_of_files_ = 0;
  unsigned loading_ = 0;
  std::atomic<bool> is_closing_ = false;
  TaskGroup requests_;
};

}  // namespace

std::unique_ptr<RecordSource> read_ahead_in(const Folder& folder, const Manifest& manifest,
                                            std::span<const Extent> extents) {
  return std::make_unique<ReadAhead>(folder, manifest, extents);
}

}  // namespace ckpt::s3
