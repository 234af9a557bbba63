#include "core/tracker/hooks/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks {
namespace {

std::optional<Block> block_at(Address address) {
  const std::lock_guard lock(tracker().mutex);
  const Block* block = tracker().blocks.find(address);
  return block != nullptr ? std::optional(*block) : std::nullopt;
}

void correct_attribute(const Block& block, int attribute, void* value) {
  const auto put = [value](auto answer) { std::memcpy(value, &answer, sizeof answer); };
  if (attribute == kContextAttribute)
    put(reinterpret_cast<Address>(tracker().gpus[block.gpu].context));
  if (attribute == kSyncMemopsAttribute) put(block.syncs_memops ? 1U : 0U);
  if (attribute == kBufferIdAttribute) put(block.id);
  if (attribute == kIsIpcCapableAttribute) put(block.opens == 0);
  if (attribute == kRangeStartAttribute) put(block.address);
  if (attribute == kRangeSizeAttribute) put(block.bytes);
  if (attribute == kHandleTypesAttribute) put(0U);
}

int change_peer_access(Call& call, bool is_allowed) {
  if (const int code = call.forward()) return code;
  Tracker& state = tracker();
  const std::lock_guard lock(state.mutex);
  int peer = 0;
  for (int number = 0; number < static_cast<int>(kGpusMax); ++number) state.gpus.attach(number);
  const std::optional<int> owner = state.gpus.number_of(call.argument<void*>(0));
  if (!owner || driver().current_gpu(&peer) || peer == *owner || peer >= static_cast<int>(kGpusMax))
    return 0;
  return state.blocks.set_peer_access(*owner, peer, is_allowed).code;
}

}  // namespace

// During a capture the driver may forbid allocating and freeing, by the capture's mode and thread.
// A tiny allocation of its own gets the very answer, and has the same effect on the capture.
int refusal_during_capture() {
  if (!tracker().gate.has_captures()) return 0;
  Address address = 0;
  if (const Failure failure = driver().allocate(&address, 1))
    return failure.code == kOutOfMemory ? 0 : failure.code;
  return driver().free(address).code;
}

int retry_without_shadows(Call& call) {
  const bool had_shadows = tracker().has_shadows();
  const int code = call.forward();
  if (code != kOutOfMemory || !had_shadows) return code;
  tracker().wait_for_shadows();
  return call.forward();
}

int allocate(Call& call) {
  Tracker& state = tracker();
  auto* address = call.argument<Address*>(0);
  const auto bytes = call.argument<std::uint64_t>(1);
  if (address == nullptr || !Blocks::can_track(bytes)) return retry_without_shadows(call);
  if (const int code = refusal_during_capture()) return code;
  const auto attempt = [&] {
    const std::lock_guard lock(state.mutex);
    const std::optional<int> gpu = state.gpus.current();
    return gpu ? state.blocks.allocate(address, bytes, *gpu).code : kInvalidValue;
  };
  int code = attempt();
  if (code == kOutOfMemory) {
    state.wait_for_shadows();
    state.free_doomed();
    code = attempt();
  }
  // The driver has the last word, and so the job gets the error that it would have got.
  return code == 0 ? 0 : retry_without_shadows(call);
}

int free_later(Call& call) {
  Tracker& state = tracker();
  const auto address = call.argument<Address>(0);
  if (!block_at(address)) return call.forward();
  if (const int code = refusal_during_capture()) return code;
  const std::lock_guard lock(state.mutex);
  const Block* block = state.blocks.find(address);
  if (block == nullptr || block->address != address || block->opens > 0) return kInvalidValue;
  state.doomed.push_back(state.blocks.forget(address));
  return 0;
}

int free(Call& call) {
  if (!block_at(call.argument<Address>(0))) return call.forward();
  const int code = free_later(call);
  return code != 0 ? code : tracker().free_doomed();
}

int address_range(Call& call) {
  std::optional<Block> block = block_at(call.argument<Address>(2));
  int code = call.forward();
  const std::lock_guard lock(tracker().mutex);
  if (const HostMemory::Range* range = tracker().host_memory.range_at(call.argument<Address>(2))) {
    block = {range->address, range->bytes};
    code = range->handle != 0 ? 0 : kNotFound;
  }
  if (code != 0 || !block) return code;
  if (auto* start = call.argument<Address*>(0)) *start = block->address;
  if (auto* size = call.argument<std::size_t*>(1)) *size = block->bytes;
  return 0;
}

int get_pointer_attribute(Call& call) {
  const std::optional<Block> block = block_at(call.argument<Address>(2));
  const int code = call.forward();
  if (code == 0 && block) correct_attribute(*block, call.argument<int>(1), call.argument<void*>(0));
  return code;
}

int get_pointer_attributes(Call& call) {
  const std::optional<Block> block = block_at(call.argument<Address>(3));
  const int code = call.forward();
  for (unsigned i = 0; code == 0 && block && i < call.argument<unsigned>(0); ++i)
    correct_attribute(*block, call.argument<const int*>(1)[i], call.argument<void**>(2)[i]);
  return code;
}

// The driver has no such setting for mapped memory. It matters only to other devices' DMA.
int set_pointer_attribute(Call& call) {
  const auto* value = call.argument<const unsigned*>(0);
  std::unique_lock lock(tracker().mutex);
  Block* block = tracker().blocks.find(call.argument<Address>(2));
  if (block != nullptr && value != nullptr && call.argument<int>(1) == kSyncMemopsAttribute) {
    block->syncs_memops = *value != 0;
    return 0;
  }
  lock.unlock();
  return call.forward();
}

int enable_peer_access(Call& call) { return change_peer_access(call, true); }
int disable_peer_access(Call& call) { return change_peer_access(call, false); }

// A save with shadows has a reference of its own, so this cannot destroy the context under it.
int release_primary_context(Call& call) {
  const std::lock_guard contexts(tracker().contexts_mutex);
  const int code = call.forward();
  if (code == 0) tracker().forget_if_ended(call.argument<int>(0));
  return code;
}

int reset_primary_context(Call& call) {
  tracker().wait_for_shadows();
  return release_primary_context(call);
}

int create_context(Call& call) {
  if (const int code = call.forward()) return code;
  const std::lock_guard lock(tracker().mutex);
  tracker().gpus.add_context(*call.argument<void**>(0));
  return 0;
}

int destroy_context(Call& call) {
  if (const int code = call.forward()) return code;
  const std::lock_guard captures(tracker().gate.captures_mutex());
  tracker().gate.forget_captures(call.argument<void*>(0));
  const std::lock_guard lock(tracker().mutex);
  tracker().gpus.forget_context(call.argument<void*>(0));
  tracker().managed.forget_context(call.argument<void*>(0));
  return 0;
}

int memory_info(Call& call) {
  const int code = call.forward();
  auto* free_bytes = call.argument<std::size_t*>(0);
  int gpu = 0;
  if (code == 0 && free_bytes != nullptr && !driver().current_gpu(&gpu) &&
      gpu < static_cast<int>(kGpusMax)) {
    *free_bytes = tracker().free_memory.on(gpu).value_or(*free_bytes) + tracker().shadow_bytes[gpu];
  }
  auto* total_bytes = call.argument<std::size_t*>(1);
  if (code == 0 && total_bytes != nullptr) *total_bytes = FreeMemory::share_of(*total_bytes);
  return code;
}

int begin_capture(Call& call) {
  Gate& gate = tracker().gate;
  const std::lock_guard lock(gate.captures_mutex());
  const int code = call.forward();
  if (code != 0) return code;
  void* context = nullptr;
  driver().current_context(&context).ignore();
  gate.begin_capture(call.argument<void*>(0), context);
  // current() notes which GPU has this context, so that its captures are forgotten when it ends.
  const std::lock_guard gpus(tracker().mutex);
  tracker().gpus.current();
  return 0;
}

int end_capture(Call& call) {
  Gate& gate = tracker().gate;
  void* stream = call.argument<void*>(0);
  const int code = call.forward();
  {
    // Some failures end the capture, and some do not.
    const std::lock_guard lock(gate.captures_mutex());
    int status = 0;
    driver()
        .capture_status(stream != nullptr ? stream : std::bit_cast<void*>(kPerThreadStream),
                        &status)
        .ignore();
    if (status == 0) gate.end_capture(stream);
  }
  tracker().free_doomed();
  return code;
}

int destroy_stream(Call& call) {
  Gate& gate = tracker().gate;
  if (!gate.has_captures()) return call.forward();
  const std::lock_guard lock(gate.captures_mutex());
  const int code = call.forward();
  if (code == 0) gate.end_capture(call.argument<void*>(0));
  return code;
}

}  // namespace ckpt::tracker::hooks
