#include "core/engine/device/side/side_drain.h"

#include <numeric>

#include "core/base/affinity.h"
#include "core/base/scope_exit.h"

namespace ckpt {
namespace {

// One batch crosses the link while the next is encoded, and a third covers a late wake-up.
constexpr std::size_t kLanesPerGpu = 3;
// Enough to keep storage busy. More would only queue before the store's other users.
constexpr std::size_t kSideWritesMax = 48;

using ChunkBatch = std::span<const std::uint32_t>;

// Runs of up to `most` chunks on one GPU each. The GPUs take turns, so that all their links work.
std::vector<ChunkBatch> cut_into_batches(const ChunkTable& table, ChunkBatch chunks,
                                         std::size_t most) {
  std::vector<ChunkBatch> runs;
  while (!chunks.empty()) {
    ChunkBatch run = chunks.first(std::min(most, chunks.size()));
    while (table.gpu_of(run.back()) != table.gpu_of(run[0])) run = run.first(run.size() - 1);
    runs.push_back(run);
    chunks = chunks.subspan(run.size());
  }
  std::vector<std::uint32_t> order(runs.size());
  std::iota(order.begin(), order.end(), 0);
  tracker::alternate_gpus(order, [&](std::uint32_t run) { return table.gpu_of(runs[run][0]); });
  std::vector<ChunkBatch> batches;
  batches.reserve(runs.size());
  for (const std::uint32_t run : order) batches.push_back(runs[run]);
  return batches;
}

}  // namespace

SideDrain::SideDrain(const ChunkTransfer& transfer, const cpu_set_t& cpus, std::size_t slots,
                     std::shared_ptr<Visit> visit)
    : transfer_{transfer.pipeline, transfer.link,   transfer.table,
                transfer.pid,      transfer.stream, is_stopped_},
      cpus_(cpus),
      visit_(std::move(visit)),
      context_(transfer.link.status()),
      slots_(slots) {
  for (std::uint32_t gpu = 0; gpu < tracker::kGpusMax; ++gpu) {
    for (std::size_t i = 0; i < kLanesPerGpu && context_->is_on(gpu); ++i)
      lanes_[gpu].emplace_back(*context_, gpu);
  }
  ScopeExit unpin([this] { slots_.unpin(*context_); });
  free_slots_ =
      slots_.pin(*context_, cpus, [&] { return transfer.give_up || visit_->is_unwanted(); });
  capacity_ = free_slots_.size();
  if (capacity_ == 0) throw os_error("pin memory for the GPU's state", ENOMEM);
  keeper_ = std::async(std::launch::async, [this] { keep(); }).share();
  unpin.dismiss();
}

SideDrain::~SideDrain() {
  announce([this] { is_stopped_ = true; });
  if (drainer_.valid()) drainer_.wait();
  keeper_.wait();
}

void SideDrain::announce(const std::function<void()>& change) {
  const std::lock_guard lock(mutex_);
  change();
  changed_.notify_all();
}

void SideDrain::guarded(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    announce([this] {
      if (!failure_) failure_ = std::current_exception();
      is_stopped_ = true;
    });
  }
}

bool SideDrain::claim() {
  const std::lock_guard lock(mutex_);
  if (state_ == State::kWaiting) state_ = State::kClaimed;
  return state_ == State::kClaimed;
}

void SideDrain::begin(std::span<const std::uint32_t> chunks, ChunkStore& store, bool compress) {
  SortedChunks sorted = sort_chunks(transfer_.table, chunks, store);
  announce([&] {
    chunks_left_.resize(transfer_.table.allocations.size());
    for (const std::uint32_t chunk : sorted.wanted)
      ++chunks_left_[transfer_.table.chunks[chunk].allocation];
    drainer_ = std::async(std::launch::async, [this, all = std::move(sorted), &store, compress] {
      guarded([&] { drain(all, store, compress); });
    });
    state_ = State::kEncoding;
  });
}

void SideDrain::add(Holder::Batch batch) {
  announce([&] { std::ranges::move(batch.descriptors, std::back_inserter(added_)); });
}

void SideDrain::wait_until_done_with(std::uint32_t end, const std::atomic<bool>& give_up) {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, kPollInterval, [&] { return released_ >= end || failure_; })) {
    if (give_up) throw os_error("store the GPU's state", ECANCELED);
  }
  if (failure_) std::rethrow_exception(failure_);
}

std::shared_future<void> SideDrain::leave_gpus() {
  announce([this] { may_leave_ = true; });
  return keeper_;
}

void SideDrain::finish(const std::function<void()>& tick) {
  while (!is_ready(drainer_, kPollInterval)) tick();
  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void SideDrain::keep() {
  context_->gpus().enter_any();
  if (wait_for_claim()) guarded([this] { follow_encoding(); });
  // Unpinning takes as long as the drain, and would hold up the driver's work for the job.
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] {
    return state_ != State::kEncoding && (may_leave_ || is_stopped_ || state_ == State::kLeft);
  });
  added_.clear();
  lock.unlock();
  const Clock::time_point start = Clock::now();
  lanes_.clear();
  imports_.clear();
  slots_.unpin(*context_);
  context_.reset();
  visit_.reset();
  transfer_.pipeline.monitor().trace().span(Stage::kGpu, "leave the GPU", start);
}

bool SideDrain::wait_for_claim() {
  std::unique_lock lock(mutex_);
  while (state_ == State::kWaiting || state_ == State::kClaimed) {
    if (is_stopped_) return false;
    if (state_ == State::kWaiting && visit_->is_unwanted()) state_ = State::kLeft;
    if (state_ != State::kLeft) changed_.wait_for(lock, kPollInterval);
  }
  return state_ != State::kLeft;
}

// Imports each allocation ahead of the encoding, and lets go of it behind.
void SideDrain::follow_encoding() {
  const ChunkTable& table = transfer_.table;
  std::unique_lock lock(mutex_);
  while (released_ < table.allocations.size() && !is_stopped_) {
    if (!added_.empty()) {
      const auto number = static_cast<std::uint32_t>(addresses_.size());
      UniqueFd memory = std::move(added_.front());
      added_.pop_front();
      const bool is_needed = chunks_left_.at(number) > 0;
      lock.unlock();
      if (is_needed) {
        must_succeed(imports_[number].open(memory.get(), table.bytes_of(number),
                                           context_->own_number_of(table.allocations[number].gpu)));
      }
      memory.reset();
      lock.lock();
      addresses_.push_back(is_needed ? imports_[number].address() : 0);
    } else if (released_ < addresses_.size() && chunks_left_[released_] == 0) {
      lock.unlock();
      imports_.erase(released_);
      lock.lock();
      ++released_;
    } else {
      changed_.wait(lock);
      continue;
    }
    changed_.notify_all();
  }
}

void SideDrain::drain(const SortedChunks& chunks, ChunkStore& store, bool compress) {
  keep_on(::pthread_self(), cpus_);
  ChunkWriter writer(transfer_, store);
  {
    const ScopeExit note_end([this] { announce([this] { state_ = State::kEncoded; }); });
    const Clock::time_point start = Clock::now();
    encode(chunks.wanted, writer, compress);
    transfer_.pipeline.monitor().trace().span(Stage::kGpu, "encode beside the driver", start);
  }
  // Until the job runs, the cores and the disk are for what it still waits for.
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return may_leave_ || is_stopped_; });
  lock.unlock();
  while (!encoded_.empty()) write_oldest(writer);
  writer.refer_to(chunks.known);
}

void SideDrain::encode(std::span<const std::uint32_t> chunks, ChunkWriter& writer, bool compress) {
  excess_ = minus_or_zero(chunks.size(), capacity_);
  const std::size_t most = std::min(EncodeLane::kChunksMax, capacity_);
  for (const ChunkBatch batch : cut_into_batches(transfer_.table, chunks, most)) {
    std::list<EncodeLane>& lanes = lanes_.at(transfer_.table.gpu_of(batch[0]));
    lanes.splice(lanes.end(), lanes, lanes.begin());
    send_batch(lanes.back(), writer);
    start_batch(lanes.back(), batch, compress);
  }
  for (auto& [gpu, lanes] : lanes_) {
    for (EncodeLane& lane : lanes) send_batch(lane, writer);
    for (EncodeLane& lane : lanes) collect(lane);
  }
}

void SideDrain::start_batch(EncodeLane& lane, std::span<const std::uint32_t> batch, bool compress) {
  const ChunkTable& table = transfer_.table;
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] {
    return table.chunks[batch.back()].allocation < addresses_.size() || is_stopped_;
  });
  if (is_stopped_) throw os_error("store the GPU's state", ECANCELED);
  std::vector<tracker::Address> addresses;
  for (const std::uint32_t chunk : batch) {
    const std::uint32_t allocation = table.chunks[chunk].allocation;
    const std::uint64_t index = chunk - table.allocations[allocation].first_chunk;
    addresses.push_back(addresses_[allocation] + index * kChunkBytesMax);
  }
  lock.unlock();
  lane.encode(batch, addresses, compress);
}

void SideDrain::send_batch(EncodeLane& lane, ChunkWriter& writer) {
  collect(lane);
  lane.send(slots_, take_slots(lane.unsent().size(), writer));
}

void SideDrain::collect(EncodeLane& lane) {
  const std::vector<tracker::Item> arrived = lane.wait();
  announce([&] {
    for (const tracker::Item& item : arrived) {
      --chunks_left_[transfer_.table.chunks[item.chunk].allocation];
      encoded_.push_back(item);
    }
  });
}

std::vector<std::uint32_t> SideDrain::take_slots(std::size_t count, ChunkWriter& writer) {
  std::unique_lock lock(mutex_);
  while (free_slots_.size() < count) {
    lock.unlock();
    for (auto& [gpu, lanes] : lanes_) {
      for (EncodeLane& lane : lanes) collect(lane);
    }
    for (std::size_t i = 0; i < kSideWritesMax && excess_ > 0 && !encoded_.empty(); ++i, --excess_)
      write_oldest(writer);
    writer.watch();
    lock.lock();
    changed_.wait_for(lock, kPollInterval, [&] { return free_slots_.size() >= count; });
  }
  std::vector<std::uint32_t> taken(free_slots_.end() - static_cast<std::ptrdiff_t>(count),
                                   free_slots_.end());
  free_slots_.resize(free_slots_.size() - count);
  return taken;
}

void SideDrain::write_oldest(ChunkWriter& writer) {
  writer.wait(kSideWritesMax);
  const tracker::Item item = encoded_.front();
  encoded_.pop_front();
  writer.submit(item, slots_.bytes_of(item.slot),
                [this, item] { announce([&] { free_slots_.push_back(item.slot); }); });
}

}  // namespace ckpt
