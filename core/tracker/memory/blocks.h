#pragma once

#include "core/tracker/memory/allocations.h"
#include "core/tracker/memory/gpus.h"

namespace ckpt::tracker {

/// After a save each piece of a block is copied to new memory, which takes that much free room.
inline constexpr std::uint64_t kPieceBytes = 256 * kMiB;

/// What the job got from one cuMemAlloc, or has opened of another process's.
struct Block {
  Address address;
  std::uint64_t bytes;  ///< As the job asked.
  int gpu;
  std::uint64_t id;
  bool syncs_memops = false;
  Loan loan;           ///< Of the first piece, if it is another process's.
  unsigned opens = 0;  ///< How often that is open.

  std::size_t pieces() const { return round_up(bytes, kPieceBytes) / kPieceBytes; }
  std::uint64_t mapped_bytes() const { return round_up(bytes, gpu::kChunkBytes); }
};

/// cuMemAlloc, made of allocations. Not thread-safe.
class Blocks {
 public:
  Blocks(Allocations& allocations, Gpus& gpus) : allocations_(allocations), gpus_(gpus) {}

  /// The driver packs smaller ones together.
  static bool can_track(std::uint64_t bytes) {
    return bytes >= gpu::kChunkBytes && bytes <= kStreamBytesMax;
  }

  /// The GPU's context must be the thread's.
  Failure allocate(Address* address, std::uint64_t bytes, int gpu);
  /// Lets other processes borrow the block's pieces, whose handles follow on from the one returned.
  Handle offer(const Block& block);
  /// Gives `block` its address, and maps `pieces` there, whose handles stay the caller's. Without
  /// any, it gets new memory.
  Failure open(Block& block, std::span<const Handle> pieces);
  /// Null if the GPU's context does not have it open.
  Block* find_opened(Loan loan, int gpu);
  /// The block that `address` is in, or null.
  Block* find(Address address);
  /// The job no longer has it. Its memory stays until free().
  Block forget(Address address);
  /// No GPU work may still use it.
  void free(const Block& block);
  /// Those of a context that has been destroyed.
  void free_all_on(int gpu);
  /// Gives GPU `peer` access to all that is and will be on `gpu`, or takes it away.
  Failure set_peer_access(int gpu, int peer, bool is_allowed);

 private:
  Failure map_pieces(const Block& block, std::span<const Handle> given);

  Allocations& allocations_;
  Gpus& gpus_;
  std::map<Address, Block> blocks_;
  std::uint64_t last_id_ = std::uint64_t{1} << 40U;  // clear of the driver's own
};

}  // namespace ckpt::tracker
