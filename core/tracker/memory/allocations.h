#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/tracker/sharing/borrower.h"

namespace ckpt::tracker {

/// Physical memory that the job has a handle or a mapping of.
struct Allocation {
  enum class Origin {
    kOwn,       ///< The tracker can give it up and make it anew.
    kBorrowed,  ///< Another process's tracker can.
    kDriver,    ///< Nobody can. It is known only so that its obstacle ends with it.
  };

  /// The driver's descriptor of it.
  Failure export_to(int* fd) const;
  bool is_parked() const { return !parked_chunks.empty(); }

  Properties properties;   ///< As the driver is given them. These three are only for our own.
  int asked_handle_types;  ///< As the job gave them.
  std::uint64_t bytes;
  Origin origin = Origin::kOwn;
  Handle real = 0;          ///< 0 while it has no memory.
  unsigned references = 1;  ///< The job's handles.
  unsigned claims = 0;      ///< Loans of it, and descriptors that stand for it.
  bool is_offered = false;  ///< Other processes may borrow it.
  Loan loan;
  bool is_detached = false;
  std::optional<Obstacle> obstacle;
  std::vector<Address> mappings;
  std::vector<gpu::Digest> parked_chunks;  ///< What it must contain again, while it is parked.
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
  Allocations(Status& status, Borrower& borrower) : status_(status), borrower_(borrower) {}

  static bool can_track(const Properties& properties, std::uint64_t bytes);

  Failure create(Handle* handle, std::uint64_t bytes, const Properties& properties);
  /// Imports the driver's descriptor `fd` of a loan. The loan is given back if that fails, or when
  /// the allocation ends.
  Failure add_loan(Handle* handle, Loan loan, int fd);
  /// Takes over the driver's handle `real`, which the job knows as `handle`.
  void adopt(Handle handle, Handle real, Obstacle obstacle);
  /// Null for one of the driver's own.
  Allocation* find(Handle handle);
  /// The handle of what is mapped at `address`, or 0.
  Handle handle_at(Address address) const;
  Failure release(Handle handle);
  void end_claim(Handle handle);
  Failure map(Address address, std::uint64_t bytes, std::uint64_t offset, Handle handle);
  /// These two take any range, whoever has mapped it.
  Failure unmap(Address address, std::uint64_t bytes);
  Failure set_access(Address address, std::uint64_t bytes, std::span<const Access> access);
  /// For the rest of the allocation's life.
  void obstruct(Allocation& allocation, Obstacle obstacle);
  void obstruct(Address address, std::uint64_t bytes, Obstacle obstacle);

  /// Maps the allocations that only other processes use, because the tracker can move only what
  /// is mapped here.
  Failure open_windows();
  void close_windows();

  /// By GPU. The driver's checkpoint takes the others, but for those that are parked.
  std::vector<Movable> movable() { return usable(false); }
  /// Frees the memory, and remembers the mappings. Both of these can be repeated after a failure.
  Failure evict(Allocation& allocation);
  /// Makes new memory, with anything in it, and maps it as before.
  Failure recreate(Allocation& allocation);

  /// Evicts it, and takes it out of the status until unpark(). Its contents are then host memory
  /// like any other, so a checkpoint need not know of it.
  Failure park(Allocation& allocation, std::vector<gpu::Digest> chunks);
  /// Once it has its memory and its contents again.
  void unpark(Allocation& allocation);
  std::vector<Movable> parked() { return usable(true); }
  /// Any thread may ask.
  std::uint64_t parked_bytes(std::size_t gpu) const { return parked_bytes_[gpu]; }

  /// Evicts all that is borrowed.
  Failure detach_loans();
  /// Up to kDescriptorsMax of those, from one lender.
  std::vector<Allocation*> next_detached();
  /// Maps one as before, from the driver's descriptor `fd`. With -1, it stays without memory.
  Failure attach(Allocation& allocation, int fd);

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
  std::vector<Movable> usable(bool is_parked);
  std::optional<Address> usable_address_of(const Allocation& allocation) const;
  Failure map_again(const Allocation& allocation);

  Status& status_;
  Borrower& borrower_;
  std::map<Handle, Allocation> allocations_;
  Mappings mappings_;
  std::array<std::atomic<std::uint64_t>, kGpusMax> parked_bytes_{};
  std::map<Address, std::uint64_t> windows_;    // their sizes
  Handle last_handle_ = Handle{0xc4b7} << 48U;  // no pointer, as the driver's handles are
};

}  // namespace ckpt::tracker
