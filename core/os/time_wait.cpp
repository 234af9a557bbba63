#include "core/os/time_wait.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>

#include "core/base/file.h"

namespace ckpt {

namespace {

std::vector<inet_diag_msg> sockets_at(std::uint16_t port) {
  std::vector<inet_diag_msg> found;
  std::vector<std::byte> buffer(32768);
  for (const std::uint8_t family : {AF_INET, AF_INET6}) {
    const UniqueFd diagnosis(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
    const struct {
      nlmsghdr header;
      inet_diag_req_v2 body;
    } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
              {family, IPPROTO_TCP, 0, 0, ~0U, {htons(port)}}};
    for (bool more = ::send(diagnosis.get(), &request, sizeof request, 0) > 0; more;) {
      const ssize_t size = ::recv(diagnosis.get(), buffer.data(), buffer.size(), 0);
      more = size > 0;
      for (Bytes rest(buffer.data(), more ? static_cast<std::size_t>(size) : 0); !rest.empty();) {
        const auto header = load<nlmsghdr>(rest);
        more = header.nlmsg_type == SOCK_DIAG_BY_FAMILY;
        if (!more) break;
        const auto socket = load<inet_diag_msg>(rest.subspan(sizeof header));
        if (socket.id.idiag_sport == htons(port)) found.push_back(socket);
        rest = rest.subspan(NLMSG_ALIGN(header.nlmsg_len));
      }
    }
  }
  return found;
}

// One that still has something to send is not merely waiting.
bool is_lingering(const inet_diag_msg& socket) {
  constexpr std::uint8_t kTimeWaitTimer = 3;
  return socket.idiag_timer == kTimeWaitTimer;
}

// In repair mode a socket takes over the two addresses, and neither opens nor closes with a packet.
template <typename Address>
void displace(int family, const Address& near, const Address& far) {
  const UniqueFd socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  const int yes = 1;
  if (::setsockopt(socket.get(), IPPROTO_TCP, TCP_REPAIR, &yes, sizeof yes) == 0 &&
      ::bind(socket.get(), reinterpret_cast<const sockaddr*>(&near), sizeof near) == 0) {
    static_cast<void>(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&far), sizeof far));
  }
}

}  // namespace

bool has_only_lingering_connections(std::uint16_t port) {
  const std::vector<inet_diag_msg> sockets = sockets_at(port);
  return !sockets.empty() && std::all_of(sockets.begin(), sockets.end(), is_lingering);
}

void end_lingering_connections(std::uint16_t port) {
  for (const inet_diag_msg& socket : sockets_at(port)) {
    if (!is_lingering(socket)) continue;
    const inet_diag_sockid& ends = socket.id;
    if (socket.idiag_family == AF_INET) {
      displace(AF_INET, sockaddr_in{AF_INET, ends.idiag_sport, {ends.idiag_src[0]}},
               sockaddr_in{AF_INET, ends.idiag_dport, {ends.idiag_dst[0]}});
    } else {
      displace(
          AF_INET6,
          sockaddr_in6{AF_INET6, ends.idiag_sport, 0, load<in6_addr>(bytes_of(ends.idiag_src))},
          sockaddr_in6{AF_INET6, ends.idiag_dport, 0, load<in6_addr>(bytes_of(ends.idiag_dst))});
    }
  }
}

}  // namespace ckpt
