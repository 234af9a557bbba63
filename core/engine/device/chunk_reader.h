#pragma once

#include <deque>

#include "core/engine/device/slot_ring.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Reads the records of chunks into the slots of a ring, in a form that the GPU's kernel decodes.
/// Use it from one thread.
class ChunkReader {
 public:
  /// Reads those of `extents` that are `wanted`, in that order. One without a hash may have any
  /// content. Keeps the references.
  ChunkReader(Pipeline& pipeline, RecordSource& source, std::span<const Extent> extents,
              std::vector<std::uint32_t> wanted, SlotRing& ring);

  /// Up to `most` items that have arrived, or none if none does within `patience`. The caller gives
  /// their slots back to the ring. Throws a kDamaged error that names the pack.
  std::vector<tracker::Item> next(std::size_t most, Duration patience);
  /// The hash that an item's record claims, until its slot is given back.
  Hash hash_of(const tracker::Item& item) const;
  /// Begins no more reads. Those under way still arrive.
  void stop() { wanted_.resize(started_); }
  bool is_done() const { return handed_out_ == wanted_.size(); }

 private:
  void start_read(tracker::Item item);
  void on_read(tracker::Item item);
  void note_arrival(const tracker::Item& item);

  Pipeline& pipeline_;
  RecordSource& source_;
  const std::span<const Extent> extents_;
  std::vector<std::uint32_t> wanted_;
  SlotRing& ring_;
  std::size_t started_ = 0;
  std::size_t handed_out_ = 0;
  std::mutex mutex_;
  std::condition_variable has_arrived_;
  std::deque<tracker::Item> arrived_;
  TaskGroup reads_;
};

}  // namespace ckpt
