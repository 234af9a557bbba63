#pragma once

#include <linux/inet_diag.h>

#include "core/os/netlink.h"

namespace ckpt {

/// What the kernel knows of the sockets in the network namespace of the thread that made this.
/// Where it will not say, there seem to be none.
class SocketDiagnostics {
 public:
  SocketDiagnostics();

  /// The inode of a Unix socket's other end; 0 if it has none, or is another kind of socket.
  std::uint32_t unix_peer_of(std::uint32_t inode);
  /// The TCP sockets, of IPv4 and IPv6, whose own port is `port`.
  std::vector<inet_diag_msg> tcp_sockets_at(std::uint16_t port);

 private:
  Netlink netlink_;
};

}  // namespace ckpt
