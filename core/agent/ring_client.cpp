#include "core/agent/ring_client.h"

#include <algorithm>

namespace ckpt::agent {

// `slack` counts the slots that the agent could fill or empty without waiting. With plenty of
// them the copy is the bottleneck; with few, the helpers' cores are worth more to the codec.
void RingClient::balance_helpers(std::uint64_t slack) {
  if (++copies_ % 8 != 0) return;
  if (slack > Ring::kSlots / 2) team_->grow();
  if (slack < Ring::kSlots / 4) team_->shrink();
}

void RingClient::put(std::uint64_t offset, const std::byte* from, std::size_t size) {
  for (std::size_t done = 0; done < size;) {
    const std::uint64_t number = ring_->published;
    while (!ring_->to_agent.wait([&] { return number - ring_->released < Ring::kSlots; })) {
    }
    balance_helpers(Ring::kSlots - (number - ring_->released));
    const std::size_t length = std::min(size - done, kChunkBytesMax);
    team_->run({ring_->slot(number), from + done, length, /*evict_source=*/true});
    ring_->captured[number % Ring::kSlots].offset = offset + done;
    ring_->captured[number % Ring::kSlots].length = length;
    ring_->published = number + 1;
    ring_->to_ckpt.ring();
    done += length;
  }
}

void RingClient::drop_offer() {
  const Ring::Offer& offer = ring_->offers[ring_->consumed % Ring::kSlots];
  offered_up_to_ = offer.offset + offer.length;
  ++ring_->consumed;
  ring_->to_ckpt.ring();
}

const Ring::Offer& RingClient::wait_for_offer_at(std::uint64_t offset) {
  ring_->wanted = offset;
  bool asked = false;
  const auto rewind_if_before = [&](std::uint64_t position) {
    if (asked || offset >= position) return;
    asked = true;
    ++ring_->rewinds;
    ring_->to_ckpt.ring();
  };
  for (;;) {
    const std::uint64_t number = ring_->consumed;
    const Ring::Offer& offer = ring_->offers[number % Ring::kSlots];
    const auto is_ready = [&] { return offer.ready == number + 1; };
    if (!is_ready()) rewind_if_before(offered_up_to_);
    while (!ring_->to_agent.wait(is_ready)) {
    }
    if (offset >= offer.offset && offset - offer.offset < offer.length) return offer;
    rewind_if_before(offer.offset);
    drop_offer();
  }
}

void RingClient::get(std::uint64_t offset, std::byte* to, std::size_t size) {
  std::uint64_t slack = 0;
  for (const std::uint64_t step : {Ring::kSlots / 4, Ring::kSlots / 2 + 1}) {
    const std::uint64_t number = ring_->consumed + step;
    if (ring_->offers[number % Ring::kSlots].ready == number + 1) slack = step;
  }
  balance_helpers(slack);

  for (std::size_t done = 0; done < size;) {
    const Ring::Offer& offer = wait_for_offer_at(offset + done);
    const std::uint64_t within = offset + done - offer.offset;
    const std::size_t length = std::min<std::uint64_t>(size - done, offer.length - within);
    const std::byte* from = ring_->slot(ring_->consumed) + offer.skip + within;
    team_->run({to + done, offer.zeros != 0 ? nullptr : from, length});
    if (within + length == offer.length) drop_offer();
    done += length;
  }
}

}  // namespace ckpt::agent
