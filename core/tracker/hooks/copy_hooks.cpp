// The driver copies between any two of its own allocations, through the host if need be. Mapped
// memory is open only to GPUs with peer access, unless the call is one of those that name both
// contexts. So the plain calls become those, where a block is out of the current GPU's reach.

#include "core/tracker/hooks/hooks.h"
#include "core/tracker/tracker.h"

namespace ckpt::tracker::hooks {
namespace {

// CUDA_MEMCPY2D
struct Copy2d {
  struct Side {
    std::size_t x, y;
    int memory_type;
    void* host;
    Address address;
    void* array;
    std::size_t pitch;
  } from, to;
  std::size_t width, height;
};

struct Contexts {
  void* to = nullptr;
  void* from = nullptr;
};

// Null for memory that is not a GPU's.
void* context_of_untracked(Address address) {
  int type = 0;
  void* context = nullptr;
  if (driver().pointer_attribute(&type, kMemoryTypeAttribute, address) || type != kDeviceMemory)
    return nullptr;
  driver().pointer_attribute(static_cast<void*>(&context), kContextAttribute, address).ignore();
  if (context == nullptr) driver().current_context(&context).ignore();
  return context;
}

// Nothing if the plain call will do.
std::optional<Contexts> contexts_for(Address to, Address from) {
  Tracker& state = tracker();
  int current = 0;
  if (driver().current_gpu(&current) || !state.gpus.has_any_but(current)) return std::nullopt;
  bool is_out_of_reach = false;
  const auto context_of_block = [&](Address address) -> void* {
    const std::lock_guard lock(state.mutex);
    const Block* block = state.blocks.find(address);
    if (block == nullptr) return nullptr;
    is_out_of_reach |= block->gpu != current && !state.gpus[block->gpu].peers[current];
    return state.gpus[block->gpu].context;
  };
  Contexts contexts{context_of_block(to), context_of_block(from)};
  if (!is_out_of_reach) return std::nullopt;
  if (contexts.to == nullptr) contexts.to = context_of_untracked(to);
  if (contexts.from == nullptr) contexts.from = context_of_untracked(from);
  if (contexts.to == nullptr || contexts.from == nullptr) return std::nullopt;
  return contexts;
}

// A copy between GPUs never makes the host wait, so one without a stream is one on the default.
void* stream_of(const Call& call, std::optional<std::size_t> index) {
  void* stream = index ? call.argument<void*>(*index) : nullptr;
  return stream == nullptr && call.is_per_thread ? std::bit_cast<void*>(kPerThreadStream) : stream;
}

int copy_box(const Call& call, Copy3d box, std::optional<std::size_t> stream) {
  const auto is_addressed = [](const Copy3d::Side& side) {
    return side.memory_type == kDeviceMemory || side.memory_type == kUnifiedMemory;
  };
  if (!is_addressed(box.to) || !is_addressed(box.from)) return call.forward();
  const std::optional<Contexts> contexts = contexts_for(box.to.address, box.from.address);
  if (!contexts) return call.forward();
  box.to.context = contexts->to;
  box.from.context = contexts->from;
  box.to.memory_type = box.from.memory_type = kDeviceMemory;
  return driver().copy_box_between(&box, stream_of(call, stream)).code;
}

}  // namespace

int copy(Call& call, std::optional<std::size_t> stream) {
  const auto to = call.argument<Address>(0);
  const auto from = call.argument<Address>(1);
  const std::optional<Contexts> contexts = contexts_for(to, from);
  if (!contexts) return call.forward();
  return driver()
      .copy_between(to, contexts->to, from, contexts->from, call.argument<std::size_t>(2),
                    stream_of(call, stream))
      .code;
}

int copy_2d(Call& call, std::optional<std::size_t> stream) {
  const auto* flat = call.argument<const Copy2d*>(0);
  if (flat == nullptr) return call.forward();
  const auto side = [&](const Copy2d::Side& one) {
    return Copy3d::Side{.x = one.x,
                        .y = one.y,
                        .memory_type = one.memory_type,
                        .address = one.address,
                        .pitch = one.pitch,
                        .height = one.y + flat->height};
  };
  return copy_box(call, {side(flat->from), side(flat->to), flat->width, flat->height, 1}, stream);
}

int copy_3d(Call& call, std::optional<std::size_t> stream) {
  const auto* box = call.argument<const Copy3d*>(0);
  return box != nullptr ? copy_box(call, *box, stream) : call.forward();
}

}  // namespace ckpt::tracker::hooks
