#include "core/base/mapping.h"

#include <sys/mman.h>

#include <cerrno>

#include "core/base/error.h"
#include "core/base/units.h"

namespace ckpt {

Mapping::Mapping(std::size_t size, int protection, int flags, int fd) {
  if (size == 0) return;
  void* address = ::mmap(nullptr, size, protection, flags, fd, 0);
  if (address == MAP_FAILED) throw os_error("map " + format_size(size) + " of memory", errno);
  bytes_ = {static_cast<std::byte*>(address), size};
  ::madvise(address, size, MADV_DONTFORK);
}

Mapping Mapping::anonymous(std::size_t size) {
  constexpr std::size_t kPage = 4 * kKiB;
  constexpr std::size_t kHugePage = 2 * kMiB;
  // The kernel aligns only some sizes, and a buffer of small pages costs the disk a request's
  // segment for each of them.
  const std::size_t slack = size >= kHugePage ? kHugePage : 0;
  Mapping mapping(size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                  -1);
  if (slack == 0) return mapping;
  const MutableBytes all = mapping.bytes_;
  const auto address = reinterpret_cast<std::uintptr_t>(all.data());
  const std::size_t head = round_up(address, kHugePage) - address;
  mapping.bytes_ = all.subspan(head, size);
  if (head > 0) ::munmap(all.data(), head);
  ::munmap(&all[head + round_up(size, kPage)], slack - head);
  ::madvise(mapping.bytes_.data(), size, MADV_HUGEPAGE);
  return mapping;
}

Mapping Mapping::shared(int fd, std::size_t size) {
  return {size, PROT_READ | PROT_WRITE, MAP_SHARED, fd};
}

Mapping Mapping::read_only(int fd, std::size_t size) { return {size, PROT_READ, MAP_SHARED, fd}; }

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

}  // namespace ckpt
