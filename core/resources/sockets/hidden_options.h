#pragma once

#include <optional>

#include "core/os/socket_diagnostics.h"
#include "core/resources/sockets/sockets.h"

// The options that getsockopt(2) does not show. Each `copy` is our descriptor of `socket`.
namespace ckpt {

/// Reads TCP-MD5 keys. It asks the kernel at most once, and only if some socket may have a key.
class TcpKeys {
 public:
  /// Each as the value for TCP_MD5SIG_EXT. Nothing if there may be keys that the kernel hides.
  std::optional<std::vector<std::string>> of(const JobSocket& socket, int copy);

 private:
  std::optional<SocketDiagnostics::KeysByInode> known_;
};

/// Sets one of those values. If that key is new to a listener, the clients that wait there came in
/// without it, and are turned away. False, with errno set, on failure.
bool give_tcp_key(int socket, const std::string& value);

/// Whether the socket has TCP-AO keys, or demands that authentication of its peers.
bool uses_tcp_ao(const JobSocket& socket, int copy);

/// Whether IP_MULTICAST_IF was given an interface's number and no address. It cannot tell, and says
/// no, for a datagram socket that has no port yet, or where multicast has a route without a
/// gateway.
bool has_numbered_multicast_interface(const JobSocket& socket, int copy);

}  // namespace ckpt
