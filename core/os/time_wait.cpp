#include "core/os/time_wait.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "core/base/file.h"
#include "core/os/socket_diagnostics.h"

namespace ckpt {

namespace {

// One that still has something to send is not merely waiting.
bool is_in_time_wait(const inet_diag_msg& socket) {
  constexpr std::uint8_t kTimeWaitTimer = 3;
  return socket.idiag_timer == kTimeWaitTimer;
}

// In repair mode a socket takes over the two addresses, and neither opens nor closes with a packet.
template <typename Address>
void replace_connection(int family, const Address& near, const Address& far) {
  const UniqueFd socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int yes = 1;
  if (::setsockopt(socket.get(), IPPROTO_TCP, TCP_REPAIR, &yes, sizeof yes) == 0 &&
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&near), sizeof near) == 0) {
    static_cast<void>(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&far), sizeof far));
  }
}

}  // namespace

bool has_only_time_wait_connections(std::uint16_t port) {
  const std::vector<inet_diag_msg> sockets = SocketDiagnostics().tcp_sockets_at(port);
  return !sockets.empty() && std::ranges::all_of(sockets, is_in_time_wait);
}

void end_time_wait_connections(std::uint16_t port) {
  for (const inet_diag_msg& socket : SocketDiagnostics().tcp_sockets_at(port)) {
    if (!is_in_time_wait(socket)) continue;
    const inet_diag_sockid& ends = socket.id;
    if (socket.idiag_family == AF_INET) {
      replace_connection(AF_INET, sockaddr_in{AF_INET, ends.idiag_sport, {ends.idiag_src[0]}},
                         sockaddr_in{AF_INET, ends.idiag_dport, {ends.idiag_dst[0]}});
    } else {
      replace_connection(
          AF_INET6,
          sockaddr_in6{AF_INET6, ends.idiag_sport, 0, load<in6_addr>(bytes_of(ends.idiag_src))},
          sockaddr_in6{AF_INET6, ends.idiag_dport, 0, load<in6_addr>(bytes_of(ends.idiag_dst))});
    }
  }
}

}  // namespace ckpt
