#pragma once

#include "core/agent/copy_team.h"

namespace ckpt::agent {

/// The agent's end of the ring. A copy cannot fail, so both calls wait as long as it takes, and
/// ckpt may be replaced meanwhile. One caller at a time.
class RingClient {
 public:
  RingClient() = default;
  RingClient(Ring& ring, CopyTeam& team) : ring_(&ring), team_(&team) {}

  /// Sends the bytes that the driver would have put at `offset` of its image.
  void put(std::uint64_t offset, const std::byte* from, std::size_t size);
  /// Gets the bytes at `offset` of the image.
  void get(std::uint64_t offset, std::byte* to, std::size_t size);

 private:
  const Ring::Offer& wait_for_offer_at(std::uint64_t offset);
  void drop_offer();
  void balance_helpers(std::uint64_t slack);

  Ring* ring_ = nullptr;
  CopyTeam* team_ = nullptr;
  std::uint64_t offered_up_to_ = 0;
  unsigned copies_ = 0;
};

}  // namespace ckpt::agent
