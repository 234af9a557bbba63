#include "core/engine/stream/ring_transfer.h"

#include <fcntl.h>

namespace ckpt {
namespace {

using agent::Ring;

Error broken_ring() {
  return {Outcome::kUndone, "the job has overwritten the memory that it shares with ckpt",
          "Look for a stray write in the job; --engine driver shares no memory.",
          ErrorId::kInjectionFailed};
}

void rethrow_if_ended(const std::shared_future<void>& thread) {
  if (thread.valid() && is_ready(thread)) thread.get();
}

}  // namespace

RingMemory map_ring(int fd) {
  const int seals = ::fcntl(fd, F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || file_size(fd, "the ring") != Ring::kBytes) {
    throw broken_ring();
  }
  return std::make_shared<Mapping>(Mapping::shared(fd, Ring::kBytes));
}

RingDrain::RingDrain(RingMemory memory, ChunkStore& store, std::uint32_t stream)
    : memory_(std::move(memory)),
      ring_(ring_in(*memory_)),
      store_(store),
      stream_(stream),
      released_(ring_.released),
      thread_(std::async(std::launch::async, [this] { run(); })) {}

RingDrain::~RingDrain() {
  stopping_ = true;
  ring_.to_ckpt.ring();
  thread_.wait();
}

void RingDrain::run() {
  std::unique_lock lock(mutex_);
  std::uint64_t next = released_;
  lock.unlock();
  while (!stopping_) {
    if (!ring_.to_ckpt.wait([&] { return ring_.published != next || stopping_; }) || stopping_) {
      continue;
    }
    const std::uint64_t offset = ring_.captured[next % Ring::kSlots].offset;
    const std::uint64_t length = ring_.captured[next % Ring::kSlots].length;
    lock.lock();
    if (length == 0 || length > kChunkBytesMax || offset > kStreamBytesMax - length ||
        next >= kExtentsMax || ring_.published - released_ > Ring::kSlots ||
        next - released_ >= Ring::kSlots) {
      throw broken_ring();
    }
    lock.unlock();
    chunks_.start();
    store_.submit({stream_, offset, next, {ring_.slot(next), length}}, [this, next](bool written) {
      if (written) on_written(next);
      chunks_.finish();
    });
    ++next;
  }
}

void RingDrain::on_written(std::uint64_t number) {
  {
    const std::lock_guard lock(mutex_);
    written_[number % Ring::kSlots] = true;
    while (std::exchange(written_[released_ % Ring::kSlots], false)) ++released_;
    ring_.released = released_;
  }
  released_more_.notify_one();
  ring_.to_agent.ring();
}

void RingDrain::throw_if_failed() {
  rethrow_if_ended(thread_);
  store_.throw_if_failed();
}

bool RingDrain::is_drained() {
  std::unique_lock lock(mutex_);
  return released_more_.wait_for(lock, kPollInterval, [&] { return released_ == ring_.published; });
}

RingFeed::RingFeed(Pipeline& pipeline, RecordSource& source, std::span<const Extent> extents,
                   std::uint64_t image_bytes, std::size_t window_bytes)
    : pipeline_(pipeline),
      source_(source),
      extents_(extents),
      image_bytes_(image_bytes),
      window_bytes_(window_bytes) {
  load_from(0);
}

RingFeed::~RingFeed() {
  stopping_ = true;
  if (!thread_.valid()) return;
  ring_->to_ckpt.ring();
  thread_.wait();
}

void RingFeed::load_from(std::uint64_t offset) {
  loader_.reset();
  loader_.emplace(pipeline_, source_, resolve_pieces(extents_, image_bytes_, offset),
                  window_bytes_);
}

void RingFeed::start(RingMemory memory) {
  memory_ = std::move(memory);
  ring_ = &ring_in(*memory_);
  take_over();
  thread_ = std::async(std::launch::async, [this] { run(); });
}

// A predecessor's offers are good up to its first gap, which the agent cannot pass.
void RingFeed::take_over() {
  ring_->capturing = 0;
  const std::uint64_t consumed = ring_->consumed;
  next_ = consumed;
  while (next_ - consumed < Ring::kSlots &&
         ring_->offers[next_ % Ring::kSlots].ready == next_ + 1) {
    ++next_;
  }
  for (Ring::Offer& offer : ring_->offers) {
    if (offer.ready > next_) offer.ready = 0;
  }
  rewinds_seen_ = ring_->rewinds;
  if (const std::uint64_t wanted = ring_->wanted; wanted != 0) load_from(wanted);
}

void RingFeed::run() {
  for (;;) {
    loader_->deliver(*this);
    if (wants_more()) offered_all_ = true;
    while (!ring_->to_ckpt.wait([this] { return !wants_more(); })) {
    }
    if (stopping_) return;
    rewinds_seen_ = ring_->rewinds;
    load_from(ring_->wanted);
  }
}

bool RingFeed::wants_more() const { return !stopping_ && ring_->rewinds == rewinds_seen_; }

std::optional<ChunkOutlet::Slot> RingFeed::reserve() {
  const auto has_room = [this] { return next_ - ring_->consumed < Ring::kSlots; };
  ring_->to_ckpt.wait([&] { return has_room() || !wants_more(); });
  if (!has_room()) return std::nullopt;
  const std::uint64_t number = next_++;
  return Slot{number, {ring_->slot(number), kChunkBytesMax}};
}

void RingFeed::commit(const Slot& slot, const Piece& piece) {
  Ring::Offer& offer = ring_->offers[slot.ticket % Ring::kSlots];
  offer.offset = piece.offset;
  offer.length = static_cast<std::uint32_t>(piece.length);
  offer.skip = piece.skip();
  offer.zeros = piece.extent == nullptr ? 1 : 0;
  offer.ready = slot.ticket + 1;
  ring_->to_agent.ring();
}

void RingFeed::throw_if_failed() { rethrow_if_ended(thread_); }

}  // namespace ckpt
