#include "tests/sim/virtual_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "tests/sim/sim_gpu.h"
#include "tests/sim/status.h"

namespace sim {
namespace {

constexpr std::uint64_t kGranule = 2U << 20U;

// The mapping keeps the file open, and so keeps its lock.
char* map_file(int fd, std::uint64_t bytes) {
  std::size_t room = bytes + kGranule;
  void* const start = ::mmap(nullptr, room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  void* data = start;
  if (start == MAP_FAILED || std::align(kGranule, bytes, data, room) == nullptr ||
      ::mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED) {
    std::abort();
  }
  ::munmap(start, bytes + kGranule - room);
  ::munmap(static_cast<char*>(data) + bytes, room - bytes);
  ::madvise(data, bytes, MADV_DONTFORK);
  return static_cast<char*>(data);
}

}  // namespace

Physical::~Physical() {
  close();
  if (path.empty()) count_import(bytes, false);
}

void Physical::open(unsigned gpu) {
  std::string draft = directory() / "dev/XXXXXX";
  const int fd = ::mkostemp(draft.data(), O_CLOEXEC);
  const bool is_on_host = properties.location != ckpt::tracker::kOnDevice;
  path = directory() / "dev" /
         ((is_on_host ? "nvidiactl-" : mapped_file_prefix(gpu)) + identity_of("self") + "-" +
          draft.substr(draft.size() - 6));
  // Other users must be able to see that it is in use.
  if (fd < 0 || ::fchmod(fd, 0644) != 0 || ::flock(fd, LOCK_SH) != 0 ||
      ::ftruncate(fd, static_cast<off_t>(bytes)) != 0 ||
      ::rename(draft.c_str(), path.c_str()) != 0) {
    std::abort();
  }
  data = map_file(fd, bytes);
  ::close(fd);
  for (std::uint64_t at = 0; at < bytes; at += kGranule) std::memset(data + at, 0x5a, 64);
}

void Physical::close() {
  if (data != nullptr) ::munmap(data, bytes);
  data = nullptr;
}

int VirtualMemory::reserve(Address* address, std::uint64_t bytes, Address wish) {
  if (bytes == 0 || bytes % kGranule != 0) return kInvalidValue;
  reservations_[*address = wish != 0 && !reservations_.contains(wish) ? wish : next_address_] =
      bytes;
  next_address_ += bytes + kGranule;
  return kOk;
}

int VirtualMemory::unreserve(Address address, std::uint64_t bytes) {
  const auto entry = reservations_.find(address);
  if (entry == reservations_.end() || entry->second != bytes ||
      mappings_.lower_bound(address) != mappings_.lower_bound(address + bytes)) {
    return kInvalidValue;
  }
  reservations_.erase(entry);
  return kOk;
}

int VirtualMemory::create(Handle* handle, std::uint64_t bytes, const Properties& properties,
                          unsigned gpu) {
  if (bytes == 0 || bytes % kGranule != 0) return kInvalidValue;
  if (bytes > free_bytes(gpu)) return kOutOfMemory;
  auto memory = std::make_shared<Physical>(properties, bytes);
  memory->open(gpu);
  *handle = add_handle(std::move(memory));
  return kOk;
}

Handle VirtualMemory::add_handle(std::shared_ptr<Physical> memory) {
  handles_[++last_handle_] = std::move(memory);
  return last_handle_;
}

Physical* VirtualMemory::find(Handle handle) const {
  return handles_.contains(handle) ? handles_.at(handle).get() : nullptr;
}

int VirtualMemory::release(Handle handle) {
  return handles_.erase(handle) > 0 ? kOk : kInvalidValue;
}

int VirtualMemory::map(Address address, std::uint64_t bytes, std::uint64_t offset, Handle handle) {
  const auto next = reservations_.upper_bound(address);
  if (find(handle) == nullptr || next == reservations_.begin() || mapping_at(address) != nullptr ||
      address + bytes > std::prev(next)->first + std::prev(next)->second) {
    return kInvalidValue;
  }
  if (offset != 0 || bytes != find(handle)->bytes) return kNotSupported;
  mappings_[address] = {handles_.at(handle)};
  return kOk;
}

std::vector<Address> VirtualMemory::tiling(Address address, std::uint64_t bytes) const {
  std::vector<Address> starts;
  Address at = address;
  for (; at < address + bytes && mappings_.contains(at); at += mappings_.at(at).memory->bytes)
    starts.push_back(at);
  return at == address + bytes ? starts : std::vector<Address>();
}

int VirtualMemory::unmap(Address address, std::uint64_t bytes) {
  const std::vector<Address> starts = tiling(address, bytes);
  for (const Address start : starts) mappings_.erase(start);
  return starts.empty() ? kInvalidValue : kOk;
}

int VirtualMemory::set_access(Address address, std::uint64_t bytes,
                              std::span<const Access> access) {
  const std::vector<Address> starts = tiling(address, bytes);
  for (const Address start : starts) {
    for (const Access& one : access) {
      mappings_.at(start).gpus.erase(one.gpu);
      if (one.flags != 0) mappings_.at(start).gpus.insert(one.gpu);
    }
  }
  return starts.empty() ? kInvalidValue : kOk;
}

int VirtualMemory::export_handle(int* fd, Handle handle) const {
  const Physical* memory = find(handle);
  if (memory == nullptr || memory->path.empty() || memory->properties.handle_types == 0)
    return kInvalidValue;
  *fd = ::open(memory->path.c_str(), O_RDWR);
  return *fd >= 0 && ::flock(*fd, LOCK_SH) == 0 ? kOk : kOperatingSystem;
}

int VirtualMemory::import_handle(Handle* handle, int fd) {
  struct stat file {};
  if (::fstat(fd, &file) != 0 || file.st_size == 0) return kInvalidValue;
  auto memory = std::make_shared<Physical>(Properties(), file.st_size);
  memory->data = map_file(fd, memory->bytes);
  count_import(memory->bytes, true);
  *handle = add_handle(std::move(memory));
  return kOk;
}

const std::pair<const Address, VirtualMemory::Mapping>* VirtualMemory::mapping_at(
    Address address) const {
  const auto next = mappings_.upper_bound(address);
  if (next == mappings_.begin()) return nullptr;
  const auto& entry = *std::prev(next);
  return address - entry.first < entry.second.memory->bytes ? &entry : nullptr;
}

bool VirtualMemory::is_on_host(Address address) const {
  return std::ranges::any_of(all(), [&](const Physical* memory) {
    return memory->properties.location != ckpt::tracker::kOnDevice &&
           reinterpret_cast<Address>(memory->data) == address;
  });
}

std::vector<Physical*> VirtualMemory::all() const {
  std::set<Physical*> found;
  for (const auto& [handle, memory] : handles_) found.insert(memory.get());
  for (const auto& [address, mapping] : mappings_) found.insert(mapping.memory.get());
  return {found.begin(), found.end()};
}

}  // namespace sim
