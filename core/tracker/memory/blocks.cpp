#include "core/tracker/memory/blocks.h"

#include <algorithm>

namespace ckpt::tracker {
namespace {

constexpr int kRdmaAttribute = 110;

}  // namespace

Failure Blocks::allocate(Address* address, std::uint64_t bytes, int gpu) {
  if (bytes > kPieceBytes) {
    // A hopeless request must not take all the free memory, piece by piece, before it fails.
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    CKPT_TRY(driver().memory_info(&free_bytes, &total_bytes));
    if (bytes > free_bytes) return {kOutOfMemory};
  }
  Block block{0, bytes, gpu};
  CKPT_TRY(open(block, {}));
  *address = block.address;
  return {};
}

Failure Blocks::open(Block& block, std::span<const Handle> pieces) {
  block.id = ++last_id_;
  CKPT_TRY(driver().reserve(&block.address, block.mapped_bytes(), gpu::kChunkBytes, 0, 0));
  if (const Failure failure = map_pieces(block, pieces)) {
    free(block);
    return failure;
  }
  blocks_.emplace(block.address, block);
  return {};
}

Failure Blocks::map_pieces(const Block& block, std::span<const Handle> given) {
  int has_rdma = 0;
  driver().gpu_attribute(&has_rdma, kRdmaAttribute, block.gpu).ignore();
  const Properties properties{.gpu = block.gpu,
                              .is_rdma_capable = static_cast<std::uint8_t>(has_rdma)};
  for (std::uint64_t at = 0; at < block.mapped_bytes(); at += kPieceBytes) {
    const std::uint64_t bytes = std::min(kPieceBytes, block.mapped_bytes() - at);
    if (!given.empty()) {
      CKPT_TRY(allocations_.map(block.address + at, bytes, 0, given[at / kPieceBytes]));
      continue;
    }
    Handle handle = 0;
    CKPT_TRY(allocations_.create(&handle, bytes, properties));
    const Failure unmapped = allocations_.map(block.address + at, bytes, 0, handle);
    allocations_.release(handle).ignore();
    if (unmapped) return unmapped;
  }
  std::vector<Access> access;
  for (int gpu = 0; gpu < static_cast<int>(kGpusMax); ++gpu) {
    if (gpu == block.gpu || gpus_[block.gpu].peers[gpu]) access.push_back({.gpu = gpu});
  }
  return allocations_.set_access(block.address, block.mapped_bytes(), access);
}

Handle Blocks::offer(const Block& block) {
  for (std::uint64_t at = 0; at < block.mapped_bytes(); at += kPieceBytes)
    allocations_.find(allocations_.handle_at(block.address + at))->is_offered = true;
  return allocations_.handle_at(block.address);
}

Block* Blocks::find_opened(Loan loan, int gpu) {
  for (auto& [address, block] : blocks_) {
    if (block.loan == loan && block.gpu == gpu) return &block;
  }
  return nullptr;
}

Block* Blocks::find(Address address) {
  const auto next = blocks_.upper_bound(address);
  if (next == blocks_.begin()) return nullptr;
  Block& block = std::prev(next)->second;
  return address - block.address < block.bytes ? &block : nullptr;
}

Block Blocks::forget(Address address) { return blocks_.extract(address).mapped(); }

void Blocks::free(const Block& block) {
  for (std::uint64_t at = 0; at < block.mapped_bytes(); at += kPieceBytes) {
    if (allocations_.handle_at(block.address + at) == 0) continue;
    allocations_.unmap(block.address + at, std::min(kPieceBytes, block.mapped_bytes() - at))
        .ignore();
  }
  driver().unreserve(block.address, block.mapped_bytes()).ignore();
}

void Blocks::free_all_on(int gpu) {
  std::erase_if(blocks_, [&](const auto& entry) {
    if (entry.second.gpu == gpu) free(entry.second);
    return entry.second.gpu == gpu;
  });
}

Failure Blocks::set_peer_access(int gpu, int peer, bool is_allowed) {
  gpus_[gpu].peers[peer] = is_allowed;
  const Access access{.gpu = peer, .flags = is_allowed ? kReadWrite : 0};
  for (const auto& [address, block] : blocks_) {
    if (block.gpu != gpu) continue;
    CKPT_TRY(allocations_.set_access(address, block.mapped_bytes(), {&access, 1}));
  }
  return {};
}

}  // namespace ckpt::tracker
