#include <algorithm>

#include "core/tracker/hooks/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks {
namespace {

using Origin = Allocation::Origin;

// Calls `on_host` or `on_gpu`, under the mutex, with what the handle at argument `index` stands
// for. For `on_gpu` that argument becomes the driver's handle. Any other goes straight on.
template <typename OnHost, typename OnGpu>
int with_handle(Call& call, std::size_t index, OnHost on_host, OnGpu on_gpu) {
  const Handle handle = call.registers[index];
  std::unique_lock lock(tracker().mutex);
  if (HostMemory::File* file = tracker().host_memory.find(handle)) return on_host(*file, handle);
  if (Allocation* allocation = tracker().allocations.find(handle)) {
    call.registers[index] = allocation->real;
    return on_gpu(*allocation, handle);
  }
  lock.unlock();
  return call.forward();
}

// For a call whose first argument receives a handle.
int forward_and_adopt(Call& call, Obstacle obstacle) {
  if (const int code = retry_without_shadows(call)) return code;
  const Handle made = *call.argument<Handle*>(0);
  const std::lock_guard lock(tracker().mutex);
  tracker().allocations.adopt(made, made, obstacle);
  return 0;
}

// Null unless the call's first two arguments are exactly such a range.
HostMemory::Range* host_range_of(const Call& call) {
  HostMemory::Range* range = tracker().host_memory.range_at(call.registers[0]);
  const bool is_whole =
      range != nullptr && range->address == call.registers[0] && range->bytes == call.registers[1];
  return is_whole ? range : nullptr;
}

// Only the driver's own memory can go at one of its addresses.
Failure leave_to_driver(HostMemory::File& file, Handle handle) {
  if (file.is_in_use) return {kNotSupported};
  Handle real = 0;
  CKPT_TRY(driver().create(&real, file.bytes, &file.properties, 0));
  tracker().host_memory.release(handle);
  tracker().allocations.adopt(handle, real, Obstacle::kDriversHostMemory);
  return {};
}

// The range was for GPU memory after all.
Failure leave_to_driver(const HostMemory::Range range) {
  if (range.handle != 0) return {kInvalidValue};
  tracker().host_memory.unreserve(range);
  Address found = 0;
  CKPT_TRY(driver().reserve(&found, range.bytes, 0, range.address, 0));
  if (found == range.address) return {};
  driver().unreserve(found, range.bytes).ignore();
  return {kNotSupported};
}

// Unlike the driver's call, pinning needs a context.
Failure open_to_gpus(const HostMemory::Range& range, std::span<const Access> access) {
  if (range.handle == 0) return {kInvalidValue};
  const auto wanted = std::ranges::find_if(
      access, [](const Access& one) { return one.location == kOnDevice && one.flags != 0; });
  if (wanted == access.end()) return {};
  void* context = nullptr;
  CKPT_TRY(driver().current_context(&context));
  if (context != nullptr) return pin_in_place(range.address, range.bytes);
  tracker().gpus.attach(wanted->gpu);
  tracker().gpus.enter_any();
  const Failure failure = pin_in_place(range.address, range.bytes);
  driver().set_context(nullptr).ignore();
  return failure;
}

}  // namespace

int create(Call& call) {
  Tracker& state = tracker();
  auto* handle = call.argument<Handle*>(0);
  const auto bytes = call.argument<std::uint64_t>(1);
  const auto* properties = call.argument<const Properties*>(2);
  HostMemory::expect_no_range();
  if (handle == nullptr || properties == nullptr || call.registers[3] != 0) return call.forward();
  if (HostMemory::can_make(*properties, bytes)) {
    const std::lock_guard lock(state.mutex);
    return state.host_memory.create(handle, bytes, *properties).code;
  }
  if (HostMemory::is_on_host(*properties))
    return forward_and_adopt(call, Obstacle::kDriversHostMemory);
  if (!Allocations::can_track(*properties, bytes)) return retry_without_shadows(call);
  std::unique_lock lock(state.mutex);
  state.gpus.attach(properties->gpu);
  Failure failure = state.allocations.create(handle, bytes, *properties);
  if (failure.code == kOutOfMemory) {
    lock.unlock();
    state.wait_for_shadows();
    lock.lock();
    failure = state.allocations.create(handle, bytes, *properties);
  }
  lock.unlock();
  return failure ? call.forward() : 0;
}

int release(Call& call) {
  return with_handle(
      call, 0,
      [](HostMemory::File& /*file*/, Handle handle) {
        tracker().host_memory.release(handle);
        return 0;
      },
      [](Allocation& /*allocation*/, Handle handle) {
        return tracker().allocations.release(handle).code;
      });
}

int reserve(Call& call) {
  const auto [address, bytes, alignment, wish, flags, unused] = call.registers;
  std::unique_lock lock(tracker().mutex);
  if (address != 0 && wish == 0 && flags == 0 && (alignment & (alignment - 1)) == 0 &&
      tracker().host_memory.reserve(call.argument<Address*>(0), bytes, alignment)) {
    return 0;
  }
  lock.unlock();
  return call.forward();
}

int unreserve(Call& call) {
  std::unique_lock lock(tracker().mutex);
  if (const HostMemory::Range* range = host_range_of(call)) {
    if (range->handle != 0) return kInvalidValue;
    tracker().host_memory.unreserve(*range);
    return 0;
  }
  lock.unlock();
  return call.forward();
}

int map(Call& call) {
  Tracker& state = tracker();
  const auto [address, bytes, offset, handle, flags, unused] = call.registers;
  std::unique_lock lock(state.mutex);
  HostMemory::File* file = state.host_memory.find(handle);
  HostMemory::Range* range = host_range_of(call);
  if (flags != 0) return kInvalidValue;
  if (file != nullptr && range != nullptr)
    return offset == 0 ? state.host_memory.map(*range, handle).code : kNotSupported;
  if (const Failure failure = file != nullptr    ? leave_to_driver(*file, handle)
                              : range != nullptr ? leave_to_driver(*range)
                                                 : Failure()) {
    return failure.code;
  }
  if (state.allocations.find(handle) != nullptr)
    return state.allocations.map(address, bytes, offset, handle).code;
  lock.unlock();
  return call.forward();
}

int unmap(Call& call) {
  const std::lock_guard lock(tracker().mutex);
  if (HostMemory::Range* range = host_range_of(call))
    return tracker().host_memory.unmap(*range).code;
  if (tracker().blocks.find(call.registers[0]) != nullptr) return kInvalidValue;
  return tracker().allocations.unmap(call.registers[0], call.registers[1]).code;
}

int set_access(Call& call) {
  const std::span access(call.argument<const Access*>(2), call.registers[3]);
  const std::lock_guard lock(tracker().mutex);
  if (const HostMemory::Range* range = host_range_of(call))
    return open_to_gpus(*range, access).code;
  if (tracker().blocks.find(call.registers[0]) != nullptr) return kInvalidValue;
  return tracker().allocations.set_access(call.registers[0], call.registers[1], access).code;
}

// Libraries ask this to tell mapped memory from cuMemAlloc's.
int retain_handle(Call& call) {
  Tracker& state = tracker();
  auto* result = call.argument<Handle*>(0);
  const Address address = call.registers[1];
  const std::lock_guard lock(state.mutex);
  const HostMemory::Range* range = state.host_memory.range_at(address);
  const Handle handle = range != nullptr ? range->handle : state.allocations.handle_at(address);
  if (handle == 0) return call.forward();
  if (result == nullptr || state.blocks.find(address) != nullptr) return kInvalidValue;
  ++(range != nullptr ? state.host_memory.find(handle)->references
                      : state.allocations.find(handle)->references);
  *result = handle;
  return 0;
}

int properties_of(Call& call) {
  auto* result = call.argument<Properties*>(0);
  return with_handle(
      call, 1,
      [&](const HostMemory::File& file, Handle /*handle*/) {
        if (result != nullptr) *result = file.properties;
        return result != nullptr ? 0 : kInvalidValue;
      },
      [&](const Allocation& allocation, Handle /*handle*/) {
        const int code = call.forward();
        if (code == 0 && allocation.origin == Origin::kOwn)
          result->handle_types = allocation.asked_handle_types;
        return code;
      });
}

int export_handle(Call& call) {
  auto* fd = call.argument<int*>(0);
  const int type = call.argument<int>(2);
  const bool wants_descriptor = fd != nullptr && type == kPosixDescriptor;
  return with_handle(
      call, 1,
      [&](HostMemory::File& file, Handle /*handle*/) {
        return wants_descriptor ? HostMemory::export_to(fd, file).code : kInvalidValue;
      },
      [&](Allocation& allocation, Handle handle) {
        if (allocation.origin != Origin::kOwn) return call.forward();
        if ((allocation.asked_handle_types & type) == 0) return kInvalidValue;
        if (wants_descriptor) return tracker().lender.make_descriptor(fd, handle).code;
        const int code = call.forward();
        if (code == 0) tracker().allocations.obstruct(allocation, Obstacle::kFabricHandle);
        return code;
      });
}

int import_handle(Call& call) {
  Tracker& state = tracker();
  auto* handle = call.argument<Handle*>(0);
  const int fd = call.argument<int>(1);
  HostMemory::expect_no_range();
  if (handle == nullptr || call.argument<int>(2) != kPosixDescriptor)
    return forward_and_adopt(call, Obstacle::kFabricHandle);
  const std::optional<Ticket> ticket = ticket_in(fd);
  std::unique_lock lock(state.mutex);
  if (!ticket && state.host_memory.import(handle, fd)) return 0;
  if (ticket && ticket->lender == state.status.id) {
    Allocation* own = state.allocations.find(ticket->item);
    if (own == nullptr) return kInvalidHandle;
    ++own->references;
    *handle = ticket->item;
    return 0;
  }
  lock.unlock();
  return ticket ? state.borrow(handle, {ticket->lender, ticket->item}).code
                : forward_and_adopt(call, Obstacle::kDriversImport);
}

int create_multicast(Call& call) { return forward_and_adopt(call, Obstacle::kMulticast); }

// Binding waits for other processes, so it must not hold the mutex.
int bind_handle(Call& call, std::size_t index) {
  std::unique_lock lock(tracker().mutex);
  if (Allocation* allocation = tracker().allocations.find(call.registers[index])) {
    tracker().allocations.obstruct(*allocation, Obstacle::kMulticast);
    call.registers[index] = allocation->real;
  }
  lock.unlock();
  return call.forward();
}

int hand_out_range(Call& call, std::size_t index, Obstacle obstacle) {
  const int code = call.forward();
  const std::lock_guard lock(tracker().mutex);
  if (code == 0)
    tracker().allocations.obstruct(call.registers[index], call.registers[index + 1], obstacle);
  return code;
}

}  // namespace ckpt::tracker::hooks
