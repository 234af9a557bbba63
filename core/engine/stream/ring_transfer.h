#pragma once

#include <atomic>
#include <future>

#include "core/agent/protocol.h"
#include "core/pipeline/chunk_store.h"
#include "core/pipeline/stream_loader.h"

// ckpt's end of the ring. The job can write to all of the ring, so nothing read from it is trusted.
// Both classes pick up wherever a predecessor stopped, even one that was killed.
namespace ckpt {

using RingMemory = std::shared_ptr<Mapping>;

/// Maps the memory of a ring, once it is sure that the job cannot shrink it.
RingMemory map_ring(int fd);
inline agent::Ring& ring_in(const Mapping& memory) {
  return *reinterpret_cast<agent::Ring*>(memory.bytes().data());
}

/// Moves captured chunks into a store, on a thread of its own. A slot is given back only when its
/// chunk and all earlier ones are written.
class RingDrain {
 public:
  RingDrain(RingMemory memory, ChunkStore& store, std::uint32_t stream);
  /// Leaves what is not yet written in the ring.
  ~RingDrain();

  std::uint32_t stream() const { return stream_; }
  void throw_if_failed();
  /// Whether all that the agent has published is written. Waits for one poll interval at most.
  bool is_drained();

 private:
  void run();
  void on_written(std::uint64_t number);

  RingMemory memory_;
  agent::Ring& ring_;
  ChunkStore& store_;
  const std::uint32_t stream_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable released_more_;
  std::uint64_t released_;
  std::array<bool, agent::Ring::kSlots> written_{};
  TaskGroup chunks_;
  std::shared_future<void> thread_;
};

/// Offers a GPU image to the agent, on a thread of its own.
class RingFeed final : private ChunkOutlet {
 public:
  /// Starts to read ahead; the ring need not exist yet. `extents` must outlive this.
  RingFeed(Pipeline& pipeline, RecordSource& source, std::span<const Extent> extents,
           std::uint64_t image_bytes, std::size_t window_bytes);
  ~RingFeed() override;

  void start(RingMemory memory);

  void throw_if_failed();
  /// Every chunk has passed its check.
  bool has_offered_all() const { return offered_all_; }

 private:
  std::optional<Slot> reserve() override;
  void commit(const Slot& slot, const Piece& piece) override;
  bool wants_more() const override;
  void take_over();
  void load_from(std::uint64_t offset);
  void run();

  Pipeline& pipeline_;
  RecordSource& source_;
  const std::span<const Extent> extents_;
  const std::uint64_t image_bytes_;
  const std::size_t window_bytes_;
  std::optional<StreamLoader> loader_;
  RingMemory memory_;
  agent::Ring* ring_ = nullptr;
  std::uint64_t next_ = 0;
  std::uint64_t rewinds_seen_ = 0;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> offered_all_ = false;
  std::shared_future<void> thread_;
};

}  // namespace ckpt
