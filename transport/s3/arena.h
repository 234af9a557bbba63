#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>

#include "core/base/mapping.h"

namespace ckpt::s3 {

/// Lends pieces of any size from a fixed amount of memory. It takes the lowest that fits, since
/// fresh memory costs more to fault in than to fill. Any thread may use it, and it must outlive
/// its pieces.
class Arena {
 public:
  /// Goes back with its last copy.
  using Piece = std::shared_ptr<const MutableBytes>;

  explicit Arena(std::size_t bytes) : memory_(Mapping::anonymous(bytes)), free_{{0, bytes}} {}

  std::size_t size() const { return memory_.bytes().size(); }

  /// Null if there is no room for it.
  Piece take(std::size_t bytes) {
    std::unique_lock lock(mutex_);
    const auto fit = std::ranges::find_if(free_, [&](auto gap) { return gap.second >= bytes; });
    if (fit == free_.end()) return nullptr;
    const auto [offset, size] = *fit;
    free_.erase(fit);
    if (size > bytes) free_.emplace(offset + bytes, size - bytes);
    lock.unlock();
    return {new MutableBytes(memory_.bytes().subspan(offset, bytes)),
            [this](const MutableBytes* piece) {
              give_back(*std::unique_ptr<const MutableBytes>(piece));
            }};
  }

 private:
  void give_back(MutableBytes piece) {
    const std::lock_guard lock(mutex_);
    auto gap = free_.emplace(piece.data() - memory_.bytes().data(), piece.size()).first;
    join_next(gap);
    if (gap != free_.begin()) join_next(--gap);
  }

  void join_next(std::map<std::size_t, std::size_t>::iterator gap) {
    if (const auto next = free_.extract(gap->first + gap->second)) gap->second += next.mapped();
  }

  const Mapping memory_;
  std::mutex mutex_;
  std::map<std::size_t, std::size_t> free_;  // sizes, by offset
};

}  // namespace ckpt::s3
