#pragma once

#include <condition_variable>
#include <deque>
#include <list>

#include "core/engine/device/chunk_writer.h"
#include "core/engine/device/holder.h"
#include "core/engine/device/side/encode_lane.h"
#include "core/engine/device/side/visit.h"

namespace ckpt {

/// Takes a process's tracked memory from its holder into RAM while the driver and CRIU work, and
/// from there to a store while the job runs. It only reads, and the holder keeps the memory until
/// the job has it back, so no failure here can harm the job.
///
///   the job runs    constructor   Makes the contexts, and pins the RAM.
///   paused          claim, begin, add..., wait_until_done_with...
///   the job runs    leave_gpus, finish
///
/// Use it from one thread at a time. Destroying it gives up at any point.
class SideDrain {
 public:
  /// `transfer` has no chunks yet. It pins up to `slots`, and throws if it can pin none.
  SideDrain(const ChunkTransfer& transfer, const cpu_set_t& cpus, std::size_t slots,
            std::shared_ptr<Visit> visit);
  SideDrain(const SideDrain&) = delete;
  SideDrain& operator=(const SideDrain&) = delete;
  ~SideDrain();

  /// False if it has left, because the job wanted the room. Otherwise it now stays.
  bool claim();
  /// How many chunks it can take without waiting for the store.
  std::size_t capacity() const { return capacity_; }
  /// Between claim() and leave_gpus().
  const SideContext& context() const { return *context_; }

  /// `chunks` of the transfer's table are to go to `store`, which must outlive this. They include
  /// the originals of all among them.
  void begin(std::span<const std::uint32_t> chunks, ChunkStore& store, bool compress);
  /// Each allocation must be added, in order.
  void add(Holder::Batch batch);
  /// Waits until it keeps no allocation before `end` on the card. Throws what has failed.
  void wait_until_done_with(std::uint32_t end, const std::atomic<bool>& give_up);

  /// Starts the writing, and the end of the contexts. The future is ready once they are gone.
  std::shared_future<void> leave_gpus();
  /// Waits until all is written, and calls `tick` meanwhile.
  void finish(const std::function<void()>& tick);

 private:
  enum class State { kWaiting, kLeft, kClaimed, kEncoding, kEncoded };

  // The thread that has the contexts and the imports.
  void keep();
  bool wait_for_claim();
  void follow_encoding();
  // The thread that encodes and writes.
  void drain(const SortedChunks& chunks, ChunkStore& store, bool compress);
  void encode(std::span<const std::uint32_t> chunks, ChunkWriter& writer, bool compress);
  void start_batch(EncodeLane& lane, std::span<const std::uint32_t> batch, bool compress);
  void send_batch(EncodeLane& lane, ChunkWriter& writer);
  std::vector<std::uint32_t> take_slots(std::size_t count, ChunkWriter& writer);
  void collect(EncodeLane& lane);
  void write_oldest(ChunkWriter& writer);

  /// Runs `work`. If it throws, keeps the first such error and stops both threads.
  void guarded(const std::function<void()>& work);
  /// Changes what `mutex_` guards, and says so.
  void announce(const std::function<void()>& change);

  std::atomic<bool> is_stopped_ = false;
  const ChunkTransfer transfer_;
  const cpu_set_t cpus_;
  std::shared_ptr<Visit> visit_;
  std::optional<SideContext> context_;
  PinnedSlots slots_;
  std::size_t capacity_ = 0;
  std::map<std::uint32_t, tracker::ImportedMemory> imports_;  // by allocation
  std::map<std::uint32_t, std::list<EncodeLane>> lanes_;      // by GPU, the one to use next first
  std::deque<tracker::Item> encoded_;
  std::size_t excess_ = 0;  // how many more must be written for all chunks to get slots

  std::mutex mutex_;
  std::condition_variable changed_;
  State state_ = State::kWaiting;
  bool may_leave_ = false;
  std::exception_ptr failure_;
  std::vector<std::uint32_t> free_slots_;
  std::deque<UniqueFd> added_;
  std::vector<tracker::Address> addresses_;  // of each allocation that was taken from `added_`
  std::vector<std::uint32_t> chunks_left_;   // by allocation
  std::uint32_t released_ = 0;               // allocations

  std::shared_future<void> keeper_;
  std::future<void> drainer_;
};

}  // namespace ckpt
