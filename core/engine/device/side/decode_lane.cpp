#include "core/engine/device/side/decode_lane.h"

namespace ckpt {

DecodeLane::DecodeLane(SideContext& context, std::uint32_t gpu)
    : gpu_(gpu), context_(context.gpus()[gpu].context), queues_(context.gpus()) {
  must_succeed(tracker::driver().set_context(context_));
  must_succeed(tracker::driver().allocate(&scratch_, kChunksMax * kChunkBytesMax));
}

DecodeLane::~DecodeLane() {
  queues_.wait().ignore();
  if (!tracker::driver().set_context(context_)) tracker::driver().free(scratch_).ignore();
}

void DecodeLane::decode(std::vector<tracker::Item> items, Bytes ring,
                        std::span<const tracker::Address> addresses) {
  items_ = std::move(items);
  gpu::CodeCall call{};
  for (std::size_t i = 0; i < items_.size(); ++i) {
    const std::uint32_t bytes = items_[i].payload_bytes;
    const bool is_raw = bytes == kChunkBytesMax;
    const tracker::Address landing = is_raw ? addresses[i] : scratch_ + i * kChunkBytesMax;
    must_succeed(queues_.copy_in(
        gpu_, landing, &ring[items_[i].slot * tracker::kSlotBytes + tracker::kPayloadOffset],
        bytes));
    if (!is_raw) call.transfers[call.count++] = {addresses[i], landing, bytes};
  }
  if (call.count > 0) must_succeed(queues_.decode(gpu_, call));
}

std::vector<tracker::Item> DecodeLane::wait() {
  if (is_busy()) must_succeed(queues_.wait());
  return std::exchange(items_, {});
}

}  // namespace ckpt
