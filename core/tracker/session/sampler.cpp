#include "core/tracker/session/sampler.h"

#include <algorithm>

namespace ckpt::tracker {
namespace {

// A chunk is hashed by one warp, so a small sample would leave the GPU nearly idle.
constexpr std::uint64_t kChunksMax = 256;
// What the reserve has left room for.
constexpr std::uint64_t kChunksMin = 4;
constexpr std::uint64_t kShareOfFreeMemory = 8;
constexpr std::size_t kDigestsOffset = kChunksMax * sizeof(Address);

}  // namespace

Failure Sampler::enter_gpu(int gpu) {
  if (gpu == gpu_) return {};
  leave_gpu();
  void* context = nullptr;
  CKPT_TRY(driver().retain_primary(&context, gpu));
  gpu_ = gpu;
  CKPT_TRY(tables_.emplace().open({context}, kDigestsOffset + kChunksMax * sizeof(gpu::Digest)));
  std::size_t free_bytes = 0;
  std::size_t total_bytes = 0;
  CKPT_TRY(driver().memory_info(&free_bytes, &total_bytes));
  capacity_ = static_cast<std::uint32_t>(
      std::clamp(free_bytes / kShareOfFreeMemory / gpu::kChunkBytes, kChunksMin, kChunksMax));
  tracker_.shadow_bytes[gpu] = std::uint64_t{capacity_} * gpu::kChunkBytes;
  CKPT_TRY(driver().allocate(&scratch_, tracker_.shadow_bytes[gpu]));
  for (std::uint64_t i = 0; i < capacity_; ++i)
    store(tables_->bytes().subspan(i * sizeof(Address)), scratch_ + i * gpu::kChunkBytes);
  return {};
}

void Sampler::leave_gpu() {
  if (gpu_ < 0) return;
  if (scratch_ != 0) driver().free(std::exchange(scratch_, 0)).ignore();
  tables_.reset();
  tracker_.shadow_bytes[gpu_] = 0;
  const std::lock_guard contexts(tracker_.contexts_mutex);
  driver().release_primary(gpu_).ignore();
  tracker_.forget_if_ended(std::exchange(gpu_, -1));
}

// The mutex keeps the job from unmapping what is being copied.
Failure Sampler::copy(std::uint32_t first, Queues& queues, std::uint32_t& count) {
  std::unique_lock lock(tracker_.mutex);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    std::uint64_t skip = first;
    for (const auto& [allocation, address] : tracker_.allocations.movable()) {
      const int gpu = allocation->properties.gpu;
      const std::uint64_t chunks = allocation->bytes / gpu::kChunkBytes;
      if (!tracker_.gpus[gpu].has_kernels()) continue;
      const std::uint64_t start = std::min(skip, chunks);
      skip -= start;
      if (start == chunks) continue;
      if (gpu != gpu_ && count == 0) {
        lock.unlock();
        CKPT_TRY(enter_gpu(gpu));
        lock.lock();
        has_moved = true;
      }
      if (has_moved || gpu != gpu_ || count == capacity_) break;
      const std::uint64_t taken = std::min<std::uint64_t>(chunks - start, capacity_ - count);
      if (const Failure failure =
              queues.copy(gpu, scratch_ + std::uint64_t{count} * gpu::kChunkBytes,
                          address + start * gpu::kChunkBytes, taken * gpu::kChunkBytes)) {
        queues.wait().ignore();
        return failure;
      }
      count += taken;
    }
  }
  return queues.wait();
}

Failure Sampler::take(std::uint32_t first, Queues& queues, Survey& sample) {
  sample = {};
  std::uint32_t count = 0;
  CKPT_TRY(copy(first, queues, count));
  if (count == 0) return {};
  const auto gpu = static_cast<std::uint32_t>(gpu_);
  CKPT_TRY(queues.hash(gpu, {tables_->address(), tables_->address() + kDigestsOffset, count}));
  CKPT_TRY(queues.wait());
  sample.members = {{nullptr, scratch_}};
  sample.allocations = {{gpu, 0, count}};
  const Bytes digests = tables_->bytes().subspan(kDigestsOffset);
  for (std::uint32_t i = 0; i < count; ++i)
    sample.chunks.push_back({load<gpu::Digest>(digests.subspan(i * sizeof(gpu::Digest))), 0, i});
  return {};
}

}  // namespace ckpt::tracker
