#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/base/mapping.h"

namespace ckpt {

/// Buffers that are used again, since fresh memory costs more to fault in than to fill. It never
/// waits, so its callers must bound how many they hold. It must outlive them.
class MappingPool {
 public:
  /// Goes back to the pool with its last copy.
  using Buffer = std::shared_ptr<Mapping>;

  /// Of at least that size, and with whatever it held before.
  Buffer acquire(std::size_t bytes) {
    auto mapping = std::make_unique<Mapping>();
    if (const std::lock_guard lock(mutex_); !free_.empty()) {
      mapping = std::move(free_.back());
      free_.pop_back();
    }
    if (mapping->bytes().size() < bytes) *mapping = Mapping::anonymous(bytes);
    return {mapping.release(), [this](Mapping* returned) {
              const std::lock_guard lock(mutex_);
              free_.emplace_back(returned);
            }};
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Mapping>> free_;
};

}  // namespace ckpt
