#pragma once

#include <cstdint>

// The kernel keeps a closed TCP connection for a minute. Unless its listener had SO_REUSEADDR,
// which NCCL's lack, nothing can listen at that port meanwhile. These act in the calling thread's
// network namespace.
namespace ckpt {

/// Whether `port` has connections that no process holds any more, and no other socket.
bool has_only_lingering_connections(std::uint16_t port);

/// Ends those that are only waiting out their time, as far as it can.
void end_lingering_connections(std::uint16_t port);

}  // namespace ckpt
