#pragma once

#include "core/engine/device/chunk_transfer.h"

namespace ckpt {

struct SortedChunks {
  std::vector<std::uint32_t> wanted;  ///< Their bytes have to cross PCIe.
  std::vector<std::uint32_t> known;   ///< Zeros, repeats, and what the store has checked.
};

SortedChunks sort_chunks(const ChunkTable& table, std::span<const std::uint32_t> chunks,
                         const ChunkStore& store);

/// Frames what a GPU has encoded, and gives it to a store. Use it from one thread. Its destructor
/// waits for the writes, so declare it after the memory that they are in.
class ChunkWriter {
 public:
  /// Chunks that are written `ahead` get no place in the stream: see ChunkStore::store_ahead.
  ChunkWriter(const ChunkTransfer& transfer, ChunkStore& store, bool is_ahead = false)
      : transfer_(transfer), store_(store), is_ahead_(is_ahead) {}

  /// `slot` has the item's payload, and is in use until `on_free` runs, on any thread.
  void submit(const tracker::Item& item, MutableBytes slot, const std::function<void()>& on_free);
  /// Writes known chunks, once all that was submitted is written, and waits for those too.
  void refer_to(std::span<const std::uint32_t> chunks);
  /// Throws if a write has failed, or the transfer is given up.
  void watch();
  /// Waits until no more than `left` writes are under way.
  void wait(std::size_t left = 0);

 private:
  RecordHeader header_of(std::uint32_t chunk) const;
  void spot_check(const RecordHeader& header, Bytes payload) const;
  Error wrong_kernels() const;

  const ChunkTransfer transfer_;
  ChunkStore& store_;
  const bool is_ahead_;
  std::size_t submitted_ = 0;
  WaitNotice notice_{"storage to take the GPU's state"};
  TaskGroup writes_;
};

}  // namespace ckpt
