#pragma once

#include <map>
#include <span>
#include <vector>

#include "core/tracker/driver.h"
#include "core/tracker/protocol.h"

namespace ckpt::tracker {

/// Physical GPU memory that the tracker can give up and make anew.
struct Allocation {
  Properties properties;   ///< As the driver is given them.
  int asked_handle_types;  ///< As the job gave them.
  std::uint64_t bytes;
  Handle real = 0;          ///< 0 while it has no memory.
  unsigned references = 1;  ///< The job's handles.
  bool is_shared = false;   ///< Something outside this process's mappings may depend on it.
  std::vector<Address> mappings;
};

/// Stands between the job and the driver's virtual memory calls. The job gets handles of our own,
/// which stay valid when the memory behind them is made anew. Not thread-safe.
class Allocations {
 public:
  struct Movable {
    Allocation* allocation;
    Address address;  ///< Where its own GPU can read and write all of it.
  };

  /// Keeps the totals of `status` up to date.
  explicit Allocations(Status& status) : status_(status) {}

  static bool can_track(const Properties& properties, std::uint64_t bytes);

  Failure create(Handle* handle, std::uint64_t bytes, const Properties& properties);
  /// Null for one of the driver's own.
  Allocation* find(Handle handle);
  /// The handle of what is mapped at `address`, or 0.
  Handle handle_at(Address address) const;
  Failure release(Handle handle);
  Failure map(Address address, std::uint64_t bytes, std::uint64_t offset, Handle handle);
  /// These two take any range, whoever has mapped it.
  Failure unmap(Address address, std::uint64_t bytes);
  Failure set_access(Address address, std::uint64_t bytes, std::span<const Access> access);
  void mark_shared(Address address, std::uint64_t bytes);

  /// By GPU. The driver's checkpoint takes the others.
  std::vector<Movable> movable();
  /// Frees the memory, and remembers the mappings. Both of these can be repeated after a failure.
  Failure evict(Allocation& allocation);
  /// Makes new memory, with anything in it, and maps it as before.
  Failure recreate(Allocation& allocation);

 private:
  struct Mapping {
    Handle handle;
    std::uint64_t bytes;
    std::uint64_t offset;
    std::vector<Access> access;
    bool is_mapped = true;
  };
  using Mappings = std::map<Address, Mapping>;

  Mappings::iterator first_in(Address address);
  Failure drop_if_unused(Handle handle);

  Status& status_;
  std::map<Handle, Allocation> allocations_;
  Mappings mappings_;
  Handle last_handle_ = Handle{0xc4b7} << 48U;  // no pointer, as the driver's handles are
};

}  // namespace ckpt::tracker
