#pragma once

#include <span>

#include "core/base/file.h"
#include "core/format/manifest.h"

namespace ckpt {

/// Keeps chosen TCP connections from sending, in the network of the thread that made it. The kernel
/// learns at once that a packet has not left, and so sends it as soon as it can, where it would
/// wait ever longer to repeat one that was lost on the way in.
///
/// It is an nftables table that belongs to a netlink socket. The kernel removes it when this object
/// goes or this process dies, and nothing else can change it.
class Fence {
 public:
  /// Holds nothing yet. Refuses if the kernel cannot do this.
  Fence();

  void hold(std::span<const TcpEnds> connections);
  /// Lets them all go. That is much quicker than destroying this.
  void lift();

 private:
  const std::string table_;
  const UniqueFd netlink_;
};

}  // namespace ckpt
