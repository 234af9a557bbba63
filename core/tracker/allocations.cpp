#include "core/tracker/allocations.h"

#include <algorithm>

namespace ckpt::tracker {
namespace {

constexpr int kCanExportAttribute = 103;

bool can_export_from(int gpu) {
  int answer = 0;
  return !driver().gpu_attribute(&answer, kCanExportAttribute, gpu) && answer != 0;
}

}  // namespace

bool Allocations::can_track(const Properties& properties, std::uint64_t bytes) {
  return properties.type == Properties().type && properties.location == kOnDevice &&
         static_cast<std::size_t>(properties.gpu) < kGpusMax && properties.compression == 0 &&
         properties.usage == 0 && bytes > 0 && bytes % gpu::kChunkBytes == 0;
}

Failure Allocations::create(Handle* handle, std::uint64_t bytes, const Properties& properties) {
  Allocation made{properties, properties.handle_types, bytes};
  if (properties.handle_types == 0 && can_export_from(properties.gpu))
    made.properties.handle_types = kPosixDescriptor;
  CKPT_TRY(driver().create(&made.real, bytes, &made.properties, 0));
  status_.gpus[properties.gpu].tracked_bytes += bytes;
  allocations_.emplace(*handle = ++last_handle_, std::move(made));
  return {};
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
  const Allocation& allocation = *find(handle);
  if (allocation.references > 0 || !allocation.mappings.empty()) return {};
  const Failure failure = driver().release(allocation.real);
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

Failure Allocations::map(Address address, std::uint64_t bytes, std::uint64_t offset,
                         Handle handle) {
  Allocation& allocation = *find(handle);
  CKPT_TRY(driver().map(address, bytes, offset, allocation.real, 0));
  allocation.mappings.push_back(address);
  mappings_.insert_or_assign(address, Mapping{handle, bytes, offset});
  return {};
}

Failure Allocations::unmap(Address address, std::uint64_t bytes) {
  CKPT_TRY(driver().unmap(address, bytes));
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

void Allocations::mark_shared(Address address, std::uint64_t bytes) {
  for (auto entry = first_in(address); entry != mappings_.end() && entry->first < address + bytes;
       ++entry) {
    find(entry->second.handle)->is_shared = true;
  }
}

std::vector<Allocations::Movable> Allocations::movable() {
  std::vector<Movable> found;
  for (auto& entry : allocations_) {
    Allocation& allocation = entry.second;
    const auto is_usable = [&](Address address) {
      const Mapping& mapping = mappings_.find(address)->second;
      return mapping.bytes == allocation.bytes &&
             std::ranges::any_of(mapping.access, [&](const Access& access) {
               return access.location == kOnDevice && access.gpu == allocation.properties.gpu &&
                      access.flags == kReadWrite;
             });
    };
    const auto address =
        std::find_if(allocation.mappings.begin(), allocation.mappings.end(), is_usable);
    if (!allocation.is_shared && address != allocation.mappings.end())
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
  status_.gpus[allocation.properties.gpu].absent_bytes += allocation.bytes;
  return {};
}

Failure Allocations::recreate(Allocation& allocation) {
  if (allocation.real == 0) {
    Handle made = 0;
    CKPT_TRY(driver().create(&made, allocation.bytes, &allocation.properties, 0));
    allocation.real = made;
    status_.gpus[allocation.properties.gpu].absent_bytes -= allocation.bytes;
  }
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

}  // namespace ckpt::tracker
