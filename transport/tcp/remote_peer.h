#pragma once

#include "core/pipeline/pipeline.h"
#include "core/store/peer.h"

namespace ckpt {

/// The `ckpt serve` at `address`, to which it connects when first asked something. A broken link is
/// tried again for as long as `deadline`. Its waits heed the cancellation of `pipeline`, which must
/// outlive it.
Peer make_remote_peer(const PeerAddress& address, Pipeline& pipeline, Duration deadline);

}  // namespace ckpt
