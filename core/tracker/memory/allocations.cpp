#include "core/tracker/memory/allocations.h"

#include <fcntl.h>

#include <algorithm>

#include "core/tracker/parking/change.h"

namespace ckpt::tracker {
namespace {

using Origin = Allocation::Origin;

constexpr int kCanExportAttribute = 103;

bool can_export_from(int gpu) {
  int answer = 0;
  return !driver().gpu_attribute(&answer, kCanExportAttribute, gpu) && answer != 0;
}

}  // namespace

Failure Allocation::export_to(int* fd) const {
  CKPT_TRY(driver().export_handle(fd, real, kPosixDescriptor, 0));
  ::fcntl(*fd, F_SETFD, FD_CLOEXEC);
  return {};
}

bool Allocations::can_track(const Properties& properties, std::uint64_t bytes) {
  return properties.type == Properties().type && properties.location == kOnDevice &&
         static_cast<std::size_t>(properties.gpu) < kGpusMax && properties.compression == 0 &&
         properties.usage == 0 && bytes > 0 && bytes % gpu::kChunkBytes == 0;
}

Failure Allocations::create(Handle* handle, std::uint64_t bytes, const Properties& properties) {
  Allocation made{properties, properties.handle_types, bytes};
  if (properties.handle_types == 0 && can_export_from(properties.gpu))
    made.properties.handle_types = kPosixDescriptor;
  const Change change;
  CKPT_TRY(driver().create(&made.real, bytes, &made.properties, 0));
  status_.gpus[properties.gpu].tracked_bytes += bytes;
  allocations_.emplace(*handle = ++last_handle_, std::move(made));
  return {};
}

Failure Allocations::add_loan(Handle* handle, Loan loan, int fd) {
  Allocation made{.origin = Origin::kBorrowed, .loan = loan};
  if (const Failure failure = driver().import_handle(&made.real, fd, kPosixDescriptor)) {
    borrower_.give_back(loan);
    return failure;
  }
  allocations_.emplace(*handle = ++last_handle_, std::move(made));
  return {};
}

void Allocations::adopt(Handle handle, Handle real, Obstacle obstacle) {
  const auto [entry, is_new] =
      allocations_.emplace(handle, Allocation{.origin = Origin::kDriver, .real = real});
  obstruct(entry->second, obstacle);
  if (is_new) return;
  // The driver has counted a second import of the same memory.
  ++entry->second.references;
  driver().release(real).ignore();
}

Allocation* Allocations::find(Handle handle) {
  const auto entry = allocations_.find(handle);
  return entry != allocations_.end() ? &entry->second : nullptr;
}

Allocations::Mappings::iterator Allocations::first_in(Address address) {
  const auto next = mappings_.upper_bound(address);
  if (next == mappings_.begin()) return next;
  const auto last = std::prev(next);
  return address - last->first < last->second.bytes ? last : next;
}

Handle Allocations::handle_at(Address address) const {
  const auto next = mappings_.upper_bound(address);
  if (next == mappings_.begin()) return 0;
  const auto& [start, mapping] = *std::prev(next);
  return address - start < mapping.bytes ? mapping.handle : 0;
}

Failure Allocations::drop_if_unused(Handle handle) {
  Allocation& allocation = *find(handle);
  if (allocation.references > 0 || allocation.claims > 0 || !allocation.mappings.empty()) return {};
  const Change change;
  if (allocation.is_parked()) unpark(allocation);
  const Failure failure = allocation.real != 0 ? driver().release(allocation.real) : Failure();
  if (allocation.origin == Origin::kBorrowed) borrower_.give_back(allocation.loan);
  if (allocation.obstacle) --status_.count_of(*allocation.obstacle);
  status_.gpus[allocation.properties.gpu].tracked_bytes -= allocation.bytes;
  allocations_.erase(handle);
  return failure;
}

Failure Allocations::release(Handle handle) {
  Allocation& allocation = *find(handle);
  if (allocation.references == 0) return {kInvalidValue};
  --allocation.references;
  return drop_if_unused(handle);
}

void Allocations::end_claim(Handle handle) {
  --find(handle)->claims;
  drop_if_unused(handle).ignore();
}

Failure Allocations::map(Address address, std::uint64_t bytes, std::uint64_t offset,
                         Handle handle) {
  Allocation& allocation = *find(handle);
  CKPT_TRY(driver().map(address, bytes, offset, allocation.real, 0));
  allocation.mappings.push_back(address);
  mappings_.insert_or_assign(address, Mapping{handle, bytes, offset});
  return {};
}

Failure Allocations::unmap(Address address, std::uint64_t bytes) {
  // The job can free a piece of a block while it is parked, and nothing else.
  const auto first = mappings_.find(address);
  if (first == mappings_.end() || first->second.is_mapped ||
      !find(first->second.handle)->is_parked()) {
    CKPT_TRY(driver().unmap(address, bytes));
  }
  for (auto entry = first_in(address); entry != mappings_.end() && entry->first < address + bytes;
       entry = mappings_.erase(entry)) {
    std::erase(find(entry->second.handle)->mappings, entry->first);
    drop_if_unused(entry->second.handle).ignore();
  }
  return {};
}

Failure Allocations::set_access(Address address, std::uint64_t bytes,
                                std::span<const Access> access) {
  CKPT_TRY(driver().set_access(address, bytes, access.data(), access.size()));
  for (auto entry = first_in(address); entry != mappings_.end() && entry->first < address + bytes;
       ++entry) {
    for (const Access& wanted : access) {
      std::erase_if(entry->second.access, [&](const Access& old) {
        return old.location == wanted.location && old.gpu == wanted.gpu;
      });
      if (wanted.flags != 0) entry->second.access.push_back(wanted);
    }
  }
  return {};
}

void Allocations::obstruct(Allocation& allocation, Obstacle obstacle) {
  if (allocation.obstacle) return;
  allocation.obstacle = obstacle;
  ++status_.count_of(obstacle);
}

void Allocations::obstruct(Address address, std::uint64_t bytes, Obstacle obstacle) {
  for (auto entry = first_in(address); entry != mappings_.end() && entry->first < address + bytes;
       ++entry) {
    obstruct(*find(entry->second.handle), obstacle);
  }
}

std::optional<Address> Allocations::usable_address_of(const Allocation& allocation) const {
  const auto lets_own_gpu_write = [&](const Access& access) {
    return access.location == kOnDevice && access.gpu == allocation.properties.gpu &&
           access.flags == kReadWrite;
  };
  for (const Address address : allocation.mappings) {
    const Mapping& mapping = mappings_.find(address)->second;
    if (mapping.bytes == allocation.bytes &&
        std::ranges::any_of(mapping.access, lets_own_gpu_write))
      return address;
  }
  return std::nullopt;
}

Failure Allocations::open_windows() {
  for (auto& [handle, allocation] : allocations_) {
    if (!allocation.is_offered || usable_address_of(allocation)) continue;
    Address address = 0;
    CKPT_TRY(driver().reserve(&address, allocation.bytes, gpu::kChunkBytes, 0, 0));
    windows_.emplace(address, allocation.bytes);
    CKPT_TRY(map(address, allocation.bytes, 0, handle));
    const Access access{.gpu = allocation.properties.gpu};
    CKPT_TRY(set_access(address, allocation.bytes, {&access, 1}));
  }
  return {};
}

void Allocations::close_windows() {
  for (const auto& [address, bytes] : std::exchange(windows_, {})) {
    unmap(address, bytes).ignore();
    driver().unreserve(address, bytes).ignore();
  }
}

std::vector<Allocations::Movable> Allocations::usable(bool is_parked) {
  std::vector<Movable> found;
  for (auto& [handle, allocation] : allocations_) {
    if (allocation.origin != Origin::kOwn || allocation.obstacle) continue;
    if (allocation.is_parked() != is_parked) continue;
    if (const auto address = usable_address_of(allocation))
      found.push_back({&allocation, *address});
  }
  std::ranges::sort(found, {}, [](const Movable& one) {
    return std::pair(one.allocation->properties.gpu, one.address);
  });
  return found;
}

Failure Allocations::evict(Allocation& allocation) {
  for (const Address address : allocation.mappings) {
    Mapping& mapping = mappings_.find(address)->second;
    if (!mapping.is_mapped) continue;
    CKPT_TRY(driver().unmap(address, mapping.bytes));
    mapping.is_mapped = false;
  }
  if (allocation.real == 0) return {};
  CKPT_TRY(driver().release(allocation.real));
  allocation.real = 0;
  if (!allocation.is_parked())
    status_.gpus[allocation.properties.gpu].absent_bytes += allocation.bytes;
  return {};
}

Failure Allocations::park(Allocation& allocation, std::vector<gpu::Digest> chunks) {
  allocation.parked_chunks = std::move(chunks);
  status_.gpus[allocation.properties.gpu].tracked_bytes -= allocation.bytes;
  parked_bytes_[allocation.properties.gpu] += allocation.bytes;
  return evict(allocation);
}

void Allocations::unpark(Allocation& allocation) {
  allocation.parked_chunks.clear();
  status_.gpus[allocation.properties.gpu].tracked_bytes += allocation.bytes;
  parked_bytes_[allocation.properties.gpu] -= allocation.bytes;
}

Failure Allocations::recreate(Allocation& allocation) {
  if (allocation.real == 0) {
    Handle made = 0;
    CKPT_TRY(driver().create(&made, allocation.bytes, &allocation.properties, 0));
    allocation.real = made;
    if (!allocation.is_parked())
      status_.gpus[allocation.properties.gpu].absent_bytes -= allocation.bytes;
  }
  return map_again(allocation);
}

Failure Allocations::map_again(const Allocation& allocation) {
  for (const Address address : allocation.mappings) {
    Mapping& mapping = mappings_.find(address)->second;
    if (!mapping.is_mapped) {
      CKPT_TRY(driver().map(address, mapping.bytes, mapping.offset, allocation.real, 0));
      mapping.is_mapped = true;
    }
    if (mapping.access.empty()) continue;
    CKPT_TRY(
        driver().set_access(address, mapping.bytes, mapping.access.data(), mapping.access.size()));
  }
  return {};
}

Failure Allocations::detach_loans() {
  for (auto& [handle, allocation] : allocations_) {
    if (allocation.origin != Origin::kBorrowed) continue;
    if (!std::exchange(allocation.is_detached, true)) ++status_.detached_loans;
    CKPT_TRY(evict(allocation));
  }
  return {};
}

std::vector<Allocation*> Allocations::next_detached() {
  std::vector<Allocation*> found;
  for (auto& [handle, allocation] : allocations_) {
    if (allocation.is_detached &&
        (found.empty() || found[0]->loan.lender == allocation.loan.lender))
      found.push_back(&allocation);
    if (found.size() == kDescriptorsMax) break;
  }
  return found;
}

Failure Allocations::attach(Allocation& allocation, int fd) {
  if (fd >= 0 && allocation.real == 0) {
    Handle imported = 0;
    CKPT_TRY(driver().import_handle(&imported, fd, kPosixDescriptor));
    allocation.real = imported;
  }
  if (allocation.real != 0) {
    CKPT_TRY(map_again(allocation));
  }
  allocation.is_detached = false;
  --status_.detached_loans;
  return {};
}

}  // namespace ckpt::tracker
