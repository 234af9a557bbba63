#include "core/engine/device/side/encode_lane.h"

namespace ckpt {

EncodeLane::EncodeLane(SideContext& context, std::uint32_t gpu)
    : gpu_(gpu), context_(context.gpus()[gpu].context), queues_(context.gpus()) {
  must_succeed(sizes_.open(context.gpus()[gpu], kChunksMax * sizeof(std::uint32_t)));
  must_succeed(tracker::driver().allocate(&scratch_, kChunksMax * tracker::kSlotBytes));
}

EncodeLane::~EncodeLane() {
  queues_.wait().ignore();
  if (!tracker::driver().set_context(context_)) tracker::driver().free(scratch_).ignore();
}

void EncodeLane::encode(std::span<const std::uint32_t> chunks,
                        std::span<const tracker::Address> addresses, bool compress) {
  gpu::CodeCall call{.compress = compress ? 1U : 0U};
  for (const tracker::Address address : addresses) {
    call.transfers[call.count] = {address, scratch_ + call.count * tracker::kSlotBytes};
    ++call.count;
  }
  must_succeed(queues_.encode(gpu_, call));
  must_succeed(queues_.gather_words(
      gpu_, sizes_.address(), scratch_ + gpu::kChunkBytes + offsetof(gpu::Plan, payload_bytes),
      tracker::kSlotBytes, call.count));
  unsent_.assign(chunks.begin(), chunks.end());
}

std::vector<tracker::Item> EncodeLane::wait() {
  must_succeed(queues_.wait());
  return std::exchange(sent_, {});
}

void EncodeLane::send(const PinnedSlots& slots, std::span<const std::uint32_t> into) {
  for (std::size_t i = 0; i < unsent_.size(); ++i) {
    const auto bytes = load<std::uint32_t>(sizes_.bytes().subspan(i * sizeof(std::uint32_t)));
    must_succeed(queues_.copy_out(gpu_, slots.bytes_of(into[i]).data() + tracker::kPayloadOffset,
                                  scratch_ + i * tracker::kSlotBytes,
                                  std::min(bytes, gpu::kChunkBytes)));
    sent_.push_back({unsent_[i], into[i], bytes});
  }
  unsent_.clear();
}

}  // namespace ckpt
