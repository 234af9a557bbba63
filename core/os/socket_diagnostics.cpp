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

int read_peer(const nlattr* attribute, void* peer) {
  if (mnl_attr_get_type(attribute) == UNIX_DIAG_PEER &&
      mnl_attr_validate(attribute, MNL_TYPE_U32) == 0) {
    *static_cast<std::uint32_t*>(peer) = mnl_attr_get_u32(attribute);
  }
  return MNL_CB_OK;
}

int read_clients(const nlattr* attribute, void* clients) {
  if (mnl_attr_get_type(attribute) == UNIX_DIAG_ICONS) {
    *static_cast<std::span<const std::uint32_t>*>(clients) = {
        static_cast<const std::uint32_t*>(mnl_attr_get_payload(attribute)),
        mnl_attr_get_payload_len(attribute) / sizeof(std::uint32_t)};
  }
  return MNL_CB_OK;
}

int read_name(const nlattr* attribute, void* name) {
  if (mnl_attr_get_type(attribute) == UNIX_DIAG_NAME) {
    *static_cast<std::string_view*>(name) = {
        static_cast<const char*>(mnl_attr_get_payload(attribute)),
        mnl_attr_get_payload_len(attribute)};
  }
  return MNL_CB_OK;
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
  // All at once, since the kernel searches every socket for a single one too.
  const unix_diag_req request{
      .sdiag_family = AF_UNIX, .udiag_states = kAllStates, .udiag_show = UDIAG_SHOW_PEER};
  std::map<std::uint32_t, std::uint32_t> peers;
  netlink_.dump(SOCK_DIAG_BY_FAMILY, bytes_of(request), [&](const nlmsghdr& reply) {
    std::uint32_t peer = 0;
    mnl_attr_parse(&reply, sizeof(unix_diag_msg), read_peer, &peer);
    const auto* socket = static_cast<const unix_diag_msg*>(mnl_nlmsg_get_payload(&reply));
    if (peer != 0) peers[socket->udiag_ino] = peer;
  });
  return peers;
}

std::multimap<std::uint32_t, std::uint32_t> SocketDiagnostics::waiting_unix_clients() {
  const unix_diag_req request{
      .sdiag_family = AF_UNIX, .udiag_states = kAllStates, .udiag_show = UDIAG_SHOW_ICONS};
  std::multimap<std::uint32_t, std::uint32_t> waiting;
  netlink_.dump(SOCK_DIAG_BY_FAMILY, bytes_of(request), [&](const nlmsghdr& reply) {
    std::span<const std::uint32_t> clients;
    mnl_attr_parse(&reply, sizeof(unix_diag_msg), read_clients, &clients);
    const auto* listener = static_cast<const unix_diag_msg*>(mnl_nlmsg_get_payload(&reply));
    for (const std::uint32_t client : clients) waiting.emplace(listener->udiag_ino, client);
  });
  return waiting;
}

bool SocketDiagnostics::has_abstract_name(const Listener& at) {
  const unix_diag_req request{
      .sdiag_family = AF_UNIX,
      .udiag_states = at.type == SOCK_DGRAM ? kAllStates : ~(1U << TCP_ESTABLISHED),
      .udiag_show = UDIAG_SHOW_NAME};
  const std::string wanted = '\0' + at.address.substr(1);
  bool is_found = false;
  netlink_.dump(SOCK_DIAG_BY_FAMILY, bytes_of(request), [&](const nlmsghdr& reply) {
    std::string_view name;
    mnl_attr_parse(&reply, sizeof(unix_diag_msg), read_name, static_cast<void*>(&name));
    const auto* socket = static_cast<const unix_diag_msg*>(mnl_nlmsg_get_payload(&reply));
    is_found |= socket->udiag_type == at.type && name == wanted;
  });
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
