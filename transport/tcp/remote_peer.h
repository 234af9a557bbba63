#pragma once

#include "core/store/peer.h"

namespace ckpt {

/// The `ckpt serve` at `address`. A broken link is tried again for as long as `deadline`.
std::unique_ptr<Peer> make_remote_peer(const PeerAddress& address, Pipeline& pipeline,
                                       Duration deadline);

}  // namespace ckpt
