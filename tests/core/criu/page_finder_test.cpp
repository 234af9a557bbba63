#include "core/criu/page_finder.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/mman.h>

#include "core/base/file.h"
#include "core/base/units.h"

namespace ckpt {
namespace {

/// Address space with pages only where they are put.
class SparseMemory {
 public:
  explicit SparseMemory(std::uint64_t bytes)
      : bytes_(bytes),
        start_(::mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (is_mapped()) ::madvise(start_, bytes, MADV_NOHUGEPAGE);
  }
  SparseMemory(const SparseMemory&) = delete;
  SparseMemory& operator=(const SparseMemory&) = delete;
  ~SparseMemory() { ::munmap(start_, bytes_); }

  bool is_mapped() const { return start_ != MAP_FAILED; }
  std::uint64_t address() const { return reinterpret_cast<std::uint64_t>(start_); }
  MutableBytes page_at(std::uint64_t offset) const {
    return {static_cast<std::byte*>(start_) + offset, kPageBytes};
  }

 private:
  const std::uint64_t bytes_;
  void* const start_;
};

TEST(PageFinder, FindsEachPageByEitherMethod) {
  constexpr std::uint64_t kBytes = kGiB;
  const SparseMemory memory(kBytes);
  ASSERT_TRUE(memory.is_mapped());
  const std::vector<std::uint64_t> offsets = {0,         kPageBytes, 64 * kMiB - kPageBytes,
                                              64 * kMiB, 700 * kMiB, kBytes - kPageBytes};
  for (const std::uint64_t offset : offsets) memory.page_at(offset)[0] = std::byte{1};
  const UniqueFd pagemap = open_file("/proc/self/pagemap", O_RDONLY);
  const std::uint64_t begin = memory.address();
  for (const auto method : {PageFinder::Method::kScan, PageFinder::Method::kRead}) {
    PageFinder finder(pagemap.get(), {}, method);
    std::vector<std::uint64_t> found;
    for (std::uint64_t at = begin; const auto page = finder.first_in(at, begin + kBytes);) {
      found.push_back(*page - begin);
      at = *page + kPageBytes;
    }
    EXPECT_EQ(found, offsets);
    EXPECT_EQ(finder.first_in(begin + kBytes - 3 * kPageBytes, begin + kBytes - kPageBytes),
              std::nullopt);
  }
}

}  // namespace
}  // namespace ckpt
