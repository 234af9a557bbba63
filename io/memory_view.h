#pragma once

#include "core/base/mapping.h"

namespace ckpt {

/// Reads a file on tmpfs through a mapping. pread has the kernel move each page to its active list,
/// under a lock that all threads share, and that takes longer than the copy. Any thread may use it.
class MemoryView {
 public:
  /// Of the first `bytes` of the file, which need not exist yet.
  MemoryView(int fd, std::uint64_t bytes);

  /// False if the range is not all in memory and in the view; pread then says why, or succeeds.
  bool read(std::uint64_t offset, MutableBytes into) const;

 private:
  Mapping mapping_;
};

}  // namespace ckpt
