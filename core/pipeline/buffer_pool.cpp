#include "core/pipeline/buffer_pool.h"

namespace ckpt {

BufferPool::BufferPool(std::size_t count, std::size_t buffer_bytes)
    : memory_(Mapping::anonymous(count * buffer_bytes)) {
  for (std::size_t i = count; i-- > 0;) free_.push_back(&memory_.bytes()[i * buffer_bytes]);
}

BufferPool::Buffer BufferPool::acquire() {
  std::unique_lock lock(mutex_);
  returned_.wait(lock, [this] { return !free_.empty(); });
  return take_locked();
}

BufferPool::Buffer BufferPool::try_acquire() {
  const std::lock_guard lock(mutex_);
  return free_.empty() ? nullptr : take_locked();
}

BufferPool::Buffer BufferPool::take_locked() {
  std::byte* buffer = free_.back();
  free_.pop_back();
  return {buffer, [this](std::byte* returned) {
            const std::lock_guard lock(mutex_);
            free_.push_back(returned);
            returned_.notify_one();
          }};
}

}  // namespace ckpt
