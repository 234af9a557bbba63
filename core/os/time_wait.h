#pragma once

#include <cstdint>

// The kernel keeps a closed TCP connection for a minute. Unless its listener had SO_REUSEADDR,
// which NCCL's lack, nothing can listen at that port meanwhile. These act in the calling thread's
// network namespace.
namespace ckpt {

/// Whether `port` has connections that are only waiting out that time, and no other socket.
bool has_only_time_wait_connections(std::uint16_t port);

/// Ends them, except those without TCP timestamps.
void end_time_wait_connections(std::uint16_t port);

}  // namespace ckpt
