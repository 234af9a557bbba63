#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "core/tracker/driver.h"

namespace sim {

using ckpt::tracker::Access;
using ckpt::tracker::Address;
using ckpt::tracker::Handle;
using ckpt::tracker::Properties;

/// The memory of one cuMemCreate: a file that takes room on its GPU for as long as any process maps
/// it or has a descriptor of it. As on a real GPU, new memory need not be zeros.
struct Physical {
  Physical(const Properties& asked, std::uint64_t size) : properties(asked), bytes(size) {}
  Physical(const Physical&) = delete;
  Physical& operator=(const Physical&) = delete;
  ~Physical();

  void open(unsigned gpu);
  void close();

  Properties properties;
  std::uint64_t bytes;
  std::string path;  ///< Empty if it was imported.
  char* data = nullptr;
};

/// The driver's virtual memory calls, which return its codes. Not thread-safe.
class VirtualMemory {
 public:
  struct Mapping {
    std::shared_ptr<Physical> memory;
    std::set<int> gpus;  ///< That have access.
  };

  int reserve(Address* address, std::uint64_t bytes, Address wish);
  int unreserve(Address address, std::uint64_t bytes);
  /// `gpu` is the host's number for the one that `properties` names.
  int create(Handle* handle, std::uint64_t bytes, const Properties& properties, unsigned gpu);
  Handle add_handle(std::shared_ptr<Physical> memory);
  Physical* find(Handle handle) const;
  int release(Handle handle);
  int map(Address address, std::uint64_t bytes, std::uint64_t offset, Handle handle);
  int unmap(Address address, std::uint64_t bytes);
  int set_access(Address address, std::uint64_t bytes, std::span<const Access> access);
  int export_handle(int* fd, Handle handle) const;
  int import_handle(Handle* handle, int fd);

  /// Null if nothing is mapped there.
  const std::pair<const Address, Mapping>* mapping_at(Address address) const;
  /// Whether the CPU sees host memory from cuMemCreate there.
  bool is_on_host(Address address) const;
  /// All that the process refers to, in the same order each time.
  std::vector<Physical*> all() const;

 private:
  /// The mappings that tile the range exactly; none if they do not.
  std::vector<Address> tiling(Address address, std::uint64_t bytes) const;

  std::map<Address, std::uint64_t> reservations_;
  std::map<Address, Mapping> mappings_;
  std::map<Handle, std::shared_ptr<Physical>> handles_;
  Address next_address_ = Address{2} << 48U;
  Handle last_handle_ = 0;
};

}  // namespace sim
