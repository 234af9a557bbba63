#include "core/pipeline/stream_loader.h"

#include <algorithm>

#include "core/base/scope_exit.h"

namespace ckpt {
namespace {

constexpr unsigned kReadsInFlightMax = 32;

class OrderedOutlet final : public ChunkOutlet {
 public:
  OrderedOutlet(unsigned slots, const Consumer& consume)
      : consume_(consume), memory_(Mapping::anonymous(slots * kChunkBytesMax)), filled_(slots) {}

  std::optional<Slot> reserve() override {
    if (reserved_ - consumed_ == filled_.size() && !consume_oldest()) return std::nullopt;
    const std::size_t index = reserved_ % filled_.size();
    return Slot{reserved_++, memory_.bytes().subspan(index * kChunkBytesMax, kChunkBytesMax)};
  }

  void commit(const Slot& slot, const Piece& piece) override {
    const Bytes chunk = piece.extent != nullptr ? slot.bytes : zero_chunk();
    const std::lock_guard lock(mutex_);
    filled_[slot.ticket % filled_.size()] = {piece.offset,
                                             chunk.subspan(piece.skip(), piece.length)};
    committed_.notify_one();
  }

  void flush() {
    while (consumed_ < reserved_) consume_oldest();
  }

 private:
  bool consume_oldest() {
    std::unique_lock lock(mutex_);
    auto& oldest = filled_[consumed_ % filled_.size()];
    if (!committed_.wait_for(lock, kPollInterval, [&] { return !oldest.second.empty(); }))
      return false;
    const auto [offset, bytes] = std::exchange(oldest, {});
    lock.unlock();
    consume_(offset, bytes);
    ++consumed_;
    return true;
  }

  const Consumer& consume_;
  Mapping memory_;
  std::uint64_t reserved_ = 0;
  std::uint64_t consumed_ = 0;
  std::mutex mutex_;
  std::condition_variable committed_;
  std::vector<std::pair<std::uint64_t, Bytes>> filled_;
};

}  // namespace

StreamLoader::StreamLoader(Pipeline& pipeline, RecordSource& source, std::vector<Piece> pieces,
                           std::size_t window_bytes)
    : pipeline_(pipeline), source_(source), pieces_(std::move(pieces)) {
  if (source_.is_immediate()) return;
  std::size_t total = 0;
  for (const Piece& piece : pieces_)
    total += piece.extent != nullptr ? piece.extent->record.bytes : 0;
  if (total == 0) return;
  window_bytes = round_up(std::max(window_bytes, kRecordBytesMax), kRecordAlignment);
  window_ = Mapping::anonymous(std::min(window_bytes, total));
  pipeline_.run(tasks_, [this] { read_ahead(); });
}

StreamLoader::~StreamLoader() {
  const std::lock_guard lock(mutex_);
  stopping_ = true;
}

StreamLoader::Read* StreamLoader::claim_next_read() {
  const std::lock_guard lock(mutex_);
  while (next_piece_ < pieces_.size() && pieces_[next_piece_].extent == nullptr) ++next_piece_;
  if (stopping_ || next_piece_ == pieces_.size() || reads_in_flight_ == kReadsInFlightMax) {
    return nullptr;
  }
  const std::uint64_t capacity = window_.bytes().size();
  const std::uint64_t bytes = pieces_[next_piece_].extent->record.bytes;
  std::uint64_t start = window_end_;
  if (start % capacity + bytes > capacity) start = round_up(start, capacity);
  if (!reads_.empty() && start + bytes - reads_.front().window_start > capacity) return nullptr;
  window_end_ = start + bytes;
  ++reads_in_flight_;
  tasks_.start();
  return &reads_.emplace_back(Read{next_piece_++, start});
}

MutableBytes StreamLoader::record_of(const Read& read) const {
  return window_.bytes().subspan(read.window_start % window_.bytes().size(),
                                 pieces_[read.piece].extent->record.bytes);
}

void StreamLoader::read_ahead() {
  // A read may complete within its call. The loop below then goes on, rather than a nested one.
  thread_local const StreamLoader* issuing = nullptr;
  if (issuing == this) return;
  const ScopeExit done([outer = std::exchange(issuing, this)] { issuing = outer; });
  while (Read* read = claim_next_read()) {
    source_.read(pieces_[read->piece].extent->record, record_of(*read),
                 [this, read](const std::exception_ptr& failure) {
                   {
                     const std::lock_guard lock(mutex_);
                     --reads_in_flight_;
                     read->arrived = failure == nullptr;
                     stopping_ = stopping_ || failure != nullptr;
                   }
                   arrived_.notify_one();
                   read_ahead();
                   tasks_.finish(failure);
                 });
  }
}

void StreamLoader::release(Read& read) {
  {
    const std::lock_guard lock(mutex_);
    read.decoded = true;
    while (!reads_.empty() && reads_.front().decoded) reads_.pop_front();
  }
  read_ahead();
}

StreamLoader::Read* StreamLoader::wait_for_read(std::size_t piece, const ChunkOutlet& outlet) {
  const Counted waiting(pipeline_.monitor().gauges().waiting_for_storage);
  std::unique_lock lock(mutex_);
  for (;;) {
    const auto read = std::partition_point(reads_.begin(), reads_.end(),
                                           [&](const Read& other) { return other.piece < piece; });
    if (read != reads_.end() && read->arrived) return &*read;
    tasks_.throw_if_failed();
    if (!outlet.wants_more()) return nullptr;
    arrived_.wait_for(lock, kPollInterval);
  }
}

std::optional<ChunkOutlet::Slot> StreamLoader::wait_for_slot(ChunkOutlet& outlet) {
  while (outlet.wants_more()) {
    tasks_.throw_if_failed();
    if (const auto slot = outlet.reserve()) return slot;
  }
  return std::nullopt;
}

bool StreamLoader::deliver_zeros(Piece piece, ChunkOutlet& outlet) {
  while (piece.length > 0) {
    const auto slot = wait_for_slot(outlet);
    if (!slot) return false;
    const std::uint64_t length = std::min<std::uint64_t>(piece.length, kChunkBytesMax);
    pipeline_.run(tasks_, [this, &outlet, slot = *slot, part = Piece{piece.offset, length}] {
      outlet.commit(slot, part);
      pipeline_.monitor().gauges().plain_bytes += part.length;
    });
    piece = {piece.offset + length, piece.length - length, nullptr};
  }
  return true;
}

bool StreamLoader::deliver_data(std::size_t piece, ChunkOutlet& outlet) {
  Read* read = nullptr;
  if (!window_.bytes().empty()) {
    read = wait_for_read(piece, outlet);
    if (read == nullptr) return false;
  }
  const auto slot = wait_for_slot(outlet);
  if (!slot) return false;
  pipeline_.run(tasks_, [this, &outlet, &piece = pieces_[piece], read, slot = *slot] {
    const Extent& extent = *piece.extent;
    const Bytes record =
        read != nullptr ? record_of(*read) : pipeline_.read_record(source_, extent.record);
    pipeline_.decode(source_, extent, record, slot.bytes.first(extent.length), Check::kPlainBytes);
    outlet.commit(slot, piece);
    pipeline_.monitor().gauges().plain_bytes += piece.length;
    if (read != nullptr) release(*read);
  });
  return true;
}

void StreamLoader::deliver(ChunkOutlet& outlet) {
  {
    // The tasks refer to `outlet`, so they must end before this call does.
    const ScopeExit settle([this] {
      std::unique_lock lock(mutex_);
      stopping_ = true;
      lock.unlock();
      tasks_.wait();
    });
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const bool zeros = pieces_[i].extent == nullptr;
      if (!(zeros ? deliver_zeros(pieces_[i], outlet) : deliver_data(i, outlet))) break;
    }
  }
  tasks_.throw_if_failed();
}

void load_in_order(StreamLoader& loader, unsigned slots, const Consumer& consume) {
  OrderedOutlet outlet(slots, consume);
  loader.deliver(outlet);
  outlet.flush();
}

}  // namespace ckpt
