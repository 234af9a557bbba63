#pragma once

#include <linux/inet_diag.h>

#include <array>
#include <map>

#include "core/format/manifest.h"
#include "core/os/netlink.h"

namespace ckpt {

/// What the kernel knows of the sockets in the network namespace of the thread that made this.
/// Where it will not say, there seem to be none.
class SocketDiagnostics {
 public:
  /// The kernel's tcp_diag_md5sig, whose header conflicts with libc's.
  struct TcpKey {
    std::uint8_t family;
    std::uint8_t prefix_bits;
    std::uint16_t length;
    std::array<std::uint32_t, 4> address;
    std::array<std::uint8_t, 80> bytes;
  };
  using KeysByInode = std::map<std::uint64_t, std::vector<TcpKey>>;

  SocketDiagnostics();

  /// The inode of each connected Unix socket's other end, by its own.
  std::map<std::uint32_t, std::uint32_t> unix_peers();
  /// The inodes of the clients that each Unix listener has yet to accept, by its own. That of a
  /// client that has closed is 0.
  std::multimap<std::uint32_t, std::uint32_t> waiting_unix_clients();
  /// Whether a Unix socket of `at`'s type has its abstract name. One that connected after it had
  /// bound the name looks like one that a listener has accepted, and does not count.
  bool has_abstract_name(const Listener& at);
  /// The TCP sockets, of IPv4 and IPv6, whose own port is `port`.
  std::vector<inet_diag_msg> tcp_sockets_at(std::uint16_t port);
  /// The TCP-MD5 keys, if any, of each socket that the kernel lists. It lists none without a port,
  /// and shows keys only with CAP_NET_ADMIN, so this is empty without.
  KeysByInode tcp_keys();
  /// The TCP connections that no process has, since it has yet to accept them or has closed them,
  /// and that may have something left to send or to be read.
  std::vector<TcpEnds> ownerless_connections();

 private:
  /// `states` has a bit for each. A `port` of 0 is any.
  std::vector<inet_diag_msg> tcp_sockets(std::uint32_t states, std::uint16_t port);

  Netlink netlink_;
};

}  // namespace ckpt
