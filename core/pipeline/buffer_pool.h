#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <vector>

#include "core/base/mapping.h"

namespace ckpt {

/// A fixed number of page-aligned buffers. Running out of them is the pipeline's back-pressure.
/// Any thread may use it; it must outlive its buffers.
class BufferPool {
 public:
  /// Goes back to the pool with its last copy.
  using Buffer = std::shared_ptr<std::byte>;

  BufferPool(std::size_t count, std::size_t buffer_bytes);

  /// Waits until a buffer is free.
  Buffer acquire();
  /// Null if none is free.
  Buffer try_acquire();

  /// All the buffers, for registering them with the kernel.
  MutableBytes memory() const { return memory_.bytes(); }

 private:
  Buffer take_locked();

  Mapping memory_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::byte*> free_;  // a stack, so that few buffers are touched and those stay cached
};

}  // namespace ckpt
