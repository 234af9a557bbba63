#include "core/tracker/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks {
namespace {

// Calls `answer` with the allocation of the handle at argument `index`, which becomes the driver's
// handle. One that is the driver's already goes straight on.
template <typename Answer>
int with_allocation(Call& call, std::size_t index, Answer answer) {
  std::unique_lock lock(tracker().mutex);
  Allocation* allocation = tracker().allocations.find(call.registers[index]);
  if (allocation == nullptr) {
    lock.unlock();
    return call.forward();
  }
  const Handle handle = std::exchange(call.registers[index], allocation->real);
  return answer(*allocation, handle);
}

}  // namespace

int create(Call& call) {
  Tracker& state = tracker();
  auto* handle = call.argument<Handle*>(0);
  const auto bytes = call.argument<std::uint64_t>(1);
  const auto* properties = call.argument<const Properties*>(2);
  if (handle == nullptr || properties == nullptr || call.registers[3] != 0 ||
      !Allocations::can_track(*properties, bytes)) {
    return retry_without_shadows(call);
  }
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
  return with_allocation(call, 0, [](Allocation& /*allocation*/, Handle handle) {
    return tracker().allocations.release(handle).code;
  });
}

int map(Call& call) {
  return with_allocation(call, 3, [&](Allocation& /*allocation*/, Handle handle) {
    const auto& arguments = call.registers;
    if (arguments[4] != 0) return kInvalidValue;
    return tracker().allocations.map(arguments[0], arguments[1], arguments[2], handle).code;
  });
}

int unmap(Call& call) {
  const std::lock_guard lock(tracker().mutex);
  if (tracker().blocks.find(call.registers[0]) != nullptr) return kInvalidValue;
  return tracker().allocations.unmap(call.registers[0], call.registers[1]).code;
}

int set_access(Call& call) {
  const std::lock_guard lock(tracker().mutex);
  if (tracker().blocks.find(call.registers[0]) != nullptr) return kInvalidValue;
  const std::span access(call.argument<const Access*>(2), call.registers[3]);
  return tracker().allocations.set_access(call.registers[0], call.registers[1], access).code;
}

// Libraries ask this to tell mapped memory from cuMemAlloc's.
int retain_handle(Call& call) {
  Tracker& state = tracker();
  auto* result = call.argument<Handle*>(0);
  const std::lock_guard lock(state.mutex);
  const Handle handle = state.allocations.handle_at(call.registers[1]);
  if (handle == 0) return call.forward();
  if (result == nullptr || state.blocks.find(call.registers[1]) != nullptr) return kInvalidValue;
  ++state.allocations.find(*result = handle)->references;
  return 0;
}

int properties_of(Call& call) {
  return with_allocation(call, 1, [&](const Allocation& allocation, Handle /*handle*/) {
    const int code = call.forward();
    if (code == 0) call.argument<Properties*>(0)->handle_types = allocation.asked_handle_types;
    return code;
  });
}

int export_handle(Call& call) {
  return with_allocation(call, 1, [&](Allocation& allocation, Handle /*handle*/) {
    const int code = allocation.asked_handle_types == 0 ? kInvalidValue : call.forward();
    allocation.is_shared = allocation.is_shared || code == 0;
    return code;
  });
}

// Binding waits for other processes, so it must not hold the lock.
int share_handle(Call& call, std::size_t index) {
  std::unique_lock lock(tracker().mutex);
  if (Allocation* allocation = tracker().allocations.find(call.registers[index])) {
    allocation->is_shared = true;
    call.registers[index] = allocation->real;
  }
  lock.unlock();
  return call.forward();
}

int share_range(Call& call, std::size_t index) {
  const int code = call.forward();
  const std::lock_guard lock(tracker().mutex);
  if (code == 0)
    tracker().allocations.mark_shared(call.registers[index], call.registers[index + 1]);
  return code;
}

}  // namespace ckpt::tracker::hooks
