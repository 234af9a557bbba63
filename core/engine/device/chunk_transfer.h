#pragma once

#include <set>

#include "core/engine/device/side/filled_block.h"
#include "core/engine/device/slot_ring.h"
#include "core/pipeline/chunk_store.h"

// Moves a tracked process's chunks between its GPUs and storage. The GPU hashes, encodes and
// decodes them, so ckpt only frames the records.
namespace ckpt {

struct ChunkTransfer {
  Pipeline& pipeline;
  TrackerLink& link;
  const ChunkTable& table;
  pid_t pid;
  std::uint32_t stream;
  const std::atomic<bool>& give_up;
};

/// Puts `chunks`, which include the originals of all among them, into `store`, and returns when
/// they are written. Zeros, repeats and what the store has checked do not cross PCIe.
void drain_chunks(const ChunkTransfer& transfer, std::span<const std::uint32_t> chunks,
                  ChunkStore& store, bool compress);

/// What a chunk of a running process held when it was looked at.
struct SampledChunk {
  std::uint32_t gpu = 0;
  Hash content;

  auto operator<=>(const SampledChunk&) const = default;
};

/// Gives `store` ahead of time the chunks of a running process that it lacks, until `is_enough`.
/// `table` is the transfer's, and gets each sample in turn. Returns all that it has seen but zeros.
std::vector<SampledChunk> drain_samples(const ChunkTransfer& transfer, ChunkTable& table,
                                        ChunkStore& store, bool compress,
                                        const std::function<bool()>& is_enough);

/// How many chunks of a running process `store` lacks just now. Its session can then only sample.
std::size_t count_new_chunks(TrackerLink& link, const ChunkStore& store);

/// Before kRecreate: has the tracker copy from `blocks` the chunks that it lacks, and frees each
/// block at once. `taken` gets their numbers, also if this throws. `map` has moved the process.
void take_blocks(const ChunkTransfer& transfer, const GpuMap& map, FilledBlocks blocks,
                 std::set<std::uint32_t>& taken);

/// Fills the memory of kRecreate from `chunks`, by way of `ring`, and has the tracker verify it.
/// It reads those that were `taken` only if one is wrong. Throws a kDamaged error that names the
/// pack.
void fill_chunks(const ChunkTransfer& transfer, const StoredChunks& chunks, SlotRing& ring,
                 const std::set<std::uint32_t>& taken);

}  // namespace ckpt
