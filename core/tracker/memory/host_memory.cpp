#include "core/tracker/memory/host_memory.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <bit>

#include "core/tracker/protocol.h"

namespace ckpt::tracker {
namespace {

constexpr int kOnHost = 2;
constexpr int kOnHostNode = 3;
constexpr std::uint64_t kGranule = 2 * kMiB;
constexpr int kUnused = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// At the start of a last page of the file, for whoever imports it.
struct Label {
  std::uint64_t magic = 0x54534f4854504b43;  // "CKPTHOST"
  Properties properties;
};
constexpr std::uint64_t kLabelBytes = 4096;

[[gnu::tls_model("initial-exec")]] thread_local Handle awaiting_range = 0;

void* pointer_to(Address address) { return std::bit_cast<void*>(address); }

void prefer_node(const HostMemory::Range& range, int node) {
  if (node < 0 || node >= 64) return;
  const std::uint64_t nodes = std::uint64_t{1} << node;
  ::syscall(SYS_mbind, range.address, range.bytes, MPOL_PREFERRED, &nodes, 65, 0);
}

}  // namespace

bool HostMemory::is_on_host(const Properties& properties) {
  return properties.location == kOnHost || properties.location == kOnHostNode;
}

bool HostMemory::can_make(const Properties& properties, std::uint64_t bytes) {
  return is_on_host(properties) && properties.type == Properties().type &&
         (properties.handle_types & ~kPosixDescriptor) == 0 && bytes > 0 && bytes % kGranule == 0 &&
         bytes <= kStreamBytesMax;
}

Handle HostMemory::add(File file) {
  files_.emplace(++last_handle_, std::move(file));
  return awaiting_range = last_handle_;
}

Failure HostMemory::create(Handle* handle, std::uint64_t bytes, const Properties& properties) {
  Descriptor file = make_shared_file("ckpt-shared-memory", bytes + kLabelBytes);
  const Label label{.properties = properties};
  if (::pwrite(file.get(), &label, sizeof label, static_cast<off_t>(bytes)) != sizeof label)
    return {kOutOfMemory};
  *handle = add({std::move(file), properties, bytes});
  return {};
}

bool HostMemory::import(Handle* handle, int fd) {
  struct stat file {};
  if (::fstat(fd, &file) != 0 || !S_ISREG(file.st_mode) || file.st_size % kGranule != kLabelBytes)
    return false;
  const std::uint64_t bytes = file.st_size - kLabelBytes;
  Label label;
  if (::pread(fd, &label, sizeof label, static_cast<off_t>(bytes)) != sizeof label ||
      label.magic != Label().magic) {
    return false;
  }
  Descriptor own(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (own.get() < 0) return false;
  *handle = add({std::move(own), label.properties, bytes, 1, true});
  return true;
}

Failure HostMemory::export_to(int* fd, File& file) {
  if (file.properties.handle_types == 0) return {kInvalidValue};
  file.is_in_use = true;
  *fd = ::dup(file.descriptor.get());
  return {*fd < 0 ? kOperatingSystem : 0};
}

HostMemory::File* HostMemory::find(Handle handle) {
  const auto entry = files_.find(handle);
  return entry != files_.end() ? &entry->second : nullptr;
}

void HostMemory::release(Handle handle) {
  if (--find(handle)->references == 0) files_.erase(handle);
}

void HostMemory::expect_no_range() { awaiting_range = 0; }

bool HostMemory::reserve(Address* address, std::uint64_t bytes, std::uint64_t alignment) {
  const File* file = find(awaiting_range);
  if (file == nullptr || file->bytes != bytes) return false;
  alignment = std::max(alignment, kGranule);
  void* wide = ::mmap(nullptr, bytes + alignment, PROT_NONE, kUnused, -1, 0);
  if (wide == MAP_FAILED) return false;
  const auto start = std::bit_cast<Address>(wide);
  *address = round_up(start, alignment);
  ::munmap(wide, *address - start);
  ::munmap(pointer_to(*address + bytes), start + alignment - *address);
  ranges_.emplace(*address, Range{*address, bytes});
  expect_no_range();
  return true;
}

HostMemory::Range* HostMemory::range_at(Address address) {
  const auto next = ranges_.upper_bound(address);
  if (next == ranges_.begin()) return nullptr;
  Range& range = std::prev(next)->second;
  return address - range.address < range.bytes ? &range : nullptr;
}

void HostMemory::unreserve(const Range& range) {
  ::munmap(pointer_to(range.address), range.bytes);
  ranges_.erase(Address{range.address});
}

Failure HostMemory::map(Range& range, Handle handle) {
  File& file = *find(handle);
  if (range.handle != 0 || range.bytes != file.bytes) return {kInvalidValue};
  if (::mmap(pointer_to(range.address), range.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             file.descriptor.get(), 0) == MAP_FAILED) {
    return {kOutOfMemory};
  }
  ::madvise(pointer_to(range.address), range.bytes, MADV_DONTFORK);
  if (file.properties.location == kOnHostNode) prefer_node(range, file.properties.gpu);
  range.handle = handle;
  ++file.references;
  file.is_in_use = true;
  return {};
}

Failure HostMemory::unmap(Range& range) {
  if (range.handle == 0) return {kInvalidValue};
  driver().unpin(pointer_to(range.address)).ignore();
  if (::mmap(pointer_to(range.address), range.bytes, PROT_NONE, kUnused | MAP_FIXED, -1, 0) ==
      MAP_FAILED) {
    return {kOutOfMemory};
  }
  release(std::exchange(range.handle, 0));
  return {};
}

}  // namespace ckpt::tracker
