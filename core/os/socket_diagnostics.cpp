#include "core/os/socket_diagnostics.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
// After libc's definitions, which the kernel's headers then leave out.
#include <libmnl/libmnl.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>

#include "core/os/ip_address.h"

namespace ckpt {
namespace {

constexpr std::uint32_t kAllStates = ~0U;

// One thing that the kernel tells of Unix sockets: how to ask for it, and its type in the reply.
struct UnixFact {
  std::uint32_t show;
  std::uint16_t attribute;
};

// Calls `use` with each socket in one of `states`, and the fact's bytes, if it has any. It takes
// all at once, since the kernel searches every socket for a single one too.
void for_each_unix_socket(Netlink& netlink, std::uint32_t states, UnixFact fact,
                          const std::function<void(const unix_diag_msg&, Bytes)>& use) {
  struct Found {
    std::uint16_t type;
    Bytes bytes;
  };
  const auto pick = [](const nlattr* attribute, void* data) {
    Found& found = *static_cast<Found*>(data);
    if (mnl_attr_get_type(attribute) == found.type) {
      found.bytes = {static_cast<const std::byte*>(mnl_attr_get_payload(attribute)),
                     mnl_attr_get_payload_len(attribute)};
    }
    return MNL_CB_OK;
  };
  const unix_diag_req request{
      .sdiag_family = AF_UNIX, .udiag_states = states, .udiag_show = fact.show};
  netlink.dump(SOCK_DIAG_BY_FAMILY, bytes_of(request), [&](const nlmsghdr& reply) {
    Found found{fact.attribute};
    mnl_attr_parse(&reply, sizeof(unix_diag_msg), pick, &found);
    use(*static_cast<const unix_diag_msg*>(mnl_nlmsg_get_payload(&reply)), found.bytes);
  });
}

// The kernel adds a socket's mark on the same condition as its keys.
struct KeyReply {
  bool is_privileged = false;
  std::vector<SocketDiagnostics::TcpKey> keys;
};

int read_keys(const nlattr* attribute, void* data) {
  auto& [is_privileged, keys] = *static_cast<KeyReply*>(data);
  is_privileged |= mnl_attr_get_type(attribute) == INET_DIAG_MARK;
  if (mnl_attr_get_type(attribute) == INET_DIAG_MD5SIG) {
    const auto* first =
        static_cast<const SocketDiagnostics::TcpKey*>(mnl_attr_get_payload(attribute));
    const std::size_t count = mnl_attr_get_payload_len(attribute) / sizeof *first;
    keys.assign(first, first + count);
  }
  return MNL_CB_OK;
}

}  // namespace

SocketDiagnostics::SocketDiagnostics() : netlink_(NETLINK_SOCK_DIAG) {}

std::map<std::uint32_t, std::uint32_t> SocketDiagnostics::unix_peers() {
  std::map<std::uint32_t, std::uint32_t> peers;
  const auto note = [&](const unix_diag_msg& socket, Bytes peer) {
    if (peer.size() == sizeof(std::uint32_t) && load<std::uint32_t>(peer) != 0)
      peers[socket.udiag_ino] = load<std::uint32_t>(peer);
  };
  for_each_unix_socket(netlink_, kAllStates, {UDIAG_SHOW_PEER, UNIX_DIAG_PEER}, note);
  return peers;
}

std::multimap<std::uint32_t, std::uint32_t> SocketDiagnostics::waiting_unix_clients() {
  std::multimap<std::uint32_t, std::uint32_t> waiting;
  const auto note = [&](const unix_diag_msg& listener, Bytes clients) {
    for (; clients.size() >= sizeof(std::uint32_t);
         clients = clients.subspan(sizeof(std::uint32_t)))
      waiting.emplace(listener.udiag_ino, load<std::uint32_t>(clients));
  };
  for_each_unix_socket(netlink_, kAllStates, {UDIAG_SHOW_ICONS, UNIX_DIAG_ICONS}, note);
  return waiting;
}

bool SocketDiagnostics::has_abstract_name(const Listener& at) {
  const std::uint32_t states = at.type == SOCK_DGRAM ? kAllStates : ~(1U << TCP_ESTABLISHED);
  const std::string wanted = '\0' + at.address.substr(1);
  bool is_found = false;
  const auto note = [&](const unix_diag_msg& socket, Bytes name) {
    is_found |= socket.udiag_type == at.type && text_of(name) == wanted;
  };
  for_each_unix_socket(netlink_, states, {UDIAG_SHOW_NAME, UNIX_DIAG_NAME}, note);
  return is_found;
}

std::vector<inet_diag_msg> SocketDiagnostics::tcp_sockets_at(std::uint16_t port) {
  return tcp_sockets(kAllStates, port);
}

std::vector<TcpEnds> SocketDiagnostics::ownerless_connections() {
  constexpr std::uint32_t kIdle =
      (1U << TCP_LISTEN) | (1U << TCP_TIME_WAIT) | (1U << TCP_FIN_WAIT2) | (1U << TCP_CLOSE);
  std::vector<TcpEnds> found;
  for (const inet_diag_msg& socket : tcp_sockets(~kIdle, 0)) {
    if (socket.idiag_inode != 0) continue;
    const inet_diag_sockid& id = socket.id;
    found.push_back(
        {{ip_text(socket.idiag_family, id.idiag_src), ntohs(id.idiag_sport), SOCK_STREAM},
         {ip_text(socket.idiag_family, id.idiag_dst), ntohs(id.idiag_dport), SOCK_STREAM}});
  }
  return found;
}

std::vector<inet_diag_msg> SocketDiagnostics::tcp_sockets(std::uint32_t states,
                                                          std::uint16_t port) {
  std::vector<inet_diag_msg> found;
  for (const std::uint8_t family : {AF_INET, AF_INET6}) {
    const inet_diag_req_v2 request{.sdiag_family = family,
                                   .sdiag_protocol = IPPROTO_TCP,
                                   .idiag_states = states,
                                   .id = {.idiag_sport = htons(port)}};
    netlink_.dump(SOCK_DIAG_BY_FAMILY, bytes_of(request), [&](const nlmsghdr& reply) {
      const auto* socket = static_cast<const inet_diag_msg*>(mnl_nlmsg_get_payload(&reply));
      if (port == 0 || socket->id.idiag_sport == htons(port)) found.push_back(*socket);
    });
  }
  return found;
}

SocketDiagnostics::KeysByInode SocketDiagnostics::tcp_keys() {
  KeysByInode found;
  for (const std::uint8_t family : {AF_INET, AF_INET6}) {
    const inet_diag_req_v2 request{.sdiag_family = family,
                                   .sdiag_protocol = IPPROTO_TCP,
                                   .idiag_ext = 1U << (INET_DIAG_INFO - 1),
                                   .idiag_states = kAllStates};
    netlink_.dump(SOCK_DIAG_BY_FAMILY, bytes_of(request), [&](const nlmsghdr& reply) {
      KeyReply read;
      mnl_attr_parse(&reply, sizeof(inet_diag_msg), read_keys, &read);
      const auto* socket = static_cast<const inet_diag_msg*>(mnl_nlmsg_get_payload(&reply));
      if (read.is_privileged) found[socket->idiag_inode] = std::move(read.keys);
    });
  }
  return found;
}

}  // namespace ckpt
