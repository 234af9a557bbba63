#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "core/base/cancellation.h"

namespace ckpt {

/// Finds where a process has pages, in RAM or in swap. Use it from one thread.
class PageFinder {
 public:
  enum class Method {
    /// From Linux 6.7, the kernel passes over address space that has no page tables.
    kScan,
    /// Reads 8 bytes for each page that there could be, as CRIU does on such a kernel.
    kRead,
  };

  /// `pagemap` is the process's, and must outlive this. kScan falls back to kRead.
  PageFinder(int pagemap, Cancellation cancellation, Method method = Method::kScan)
      : pagemap_(pagemap), cancellation_(cancellation), method_(method) {}

  /// The address of the first page from `begin` on, and below `end`. Nothing if the process has
  /// gone. It may go by what it saw in an earlier call.
  std::optional<std::uint64_t> first_in(std::uint64_t begin, std::uint64_t end);

 private:
  std::optional<std::uint64_t> read_for_first_in(std::uint64_t begin, std::uint64_t end);

  const int pagemap_;
  const Cancellation cancellation_;
  Method method_;
  std::uint64_t entries_from_ = 0;
  std::vector<std::uint64_t> entries_;  // the last that were read
};

}  // namespace ckpt
