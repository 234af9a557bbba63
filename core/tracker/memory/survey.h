#pragma once

#include <atomic>
#include <ranges>

#include "core/format/hash.h"
#include "core/tracker/memory/allocations.h"
#include "core/tracker/memory/owned.h"

namespace ckpt::tracker {

/// The memory that a checkpoint moves, and the hash of each of its chunks. It stays in the job, and
/// so in its snapshot, as the record of what must come back.
struct Survey {
  /// The gate must be closed, and the job's GPU work finished.
  Failure take(Allocations& all, Gpus& gpus);
  /// Appends an allocation whose hashes are known.
  void add(const Allocations::Movable& member, std::span<const gpu::Digest> digests);
  /// Hashes again. At a difference, sets `wrong` and fails with kWrongBytes.
  Failure compare(Gpus& gpus, std::uint32_t& wrong) const;

  /// Gives each allocation that lacks it new memory, and clears the chunks that are zeros. `done`
  /// counts the allocations.
  Failure recreate(Allocations& all, Gpus& gpus, std::atomic<std::size_t>& done) const;
  /// The same for one. It leaves the clearing in `queues`.
  Failure recreate(std::size_t allocation, Allocations& all, Gpus& gpus, Queues& queues) const;

  auto chunks_of(std::size_t allocation) const {
    const AllocationInfo& info = allocations[allocation];
    return std::views::iota(info.first_chunk, info.first_chunk + info.chunks);
  }
  std::vector<gpu::Digest> digests_of(std::size_t allocation) const;
  Hash hash_of(std::uint32_t chunk) const {
    return {chunks[chunk].digest.low, chunks[chunk].digest.high};
  }
  bool is_zero(std::uint32_t chunk) const { return chunks[chunk].digest.is_zero != 0; }
  std::uint32_t gpu_of(std::uint32_t chunk) const {
    return allocations[chunks[chunk].allocation].gpu;
  }
  /// Where the chunk starts within its allocation.
  std::uint64_t offset_of(std::uint32_t chunk) const {
    return std::uint64_t{chunk - allocations[chunks[chunk].allocation].first_chunk} *
           gpu::kChunkBytes;
  }
  Address address_of(std::uint32_t chunk) const {
    return members[chunks[chunk].allocation].address + offset_of(chunk);
  }
  /// Its bytes have to cross PCIe: it is neither zeros nor a repeat.
  bool needs_transfer(std::uint32_t chunk) const {
    return !is_zero(chunk) && chunks[chunk].original == chunk;
  }

  /// These point into Allocations, and so are good only while the gate is closed.
  std::vector<Allocations::Movable> members;
  std::vector<AllocationInfo> allocations;
  std::vector<ChunkInfo> chunks;
};

}  // namespace ckpt::tracker
