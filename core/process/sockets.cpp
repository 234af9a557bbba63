#include "core/process/sockets.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <set>

#include "core/os/namespaces.h"
#include "core/os/procfs.h"
#include "core/os/socket_address.h"

namespace ckpt {

namespace {

int option_of(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

// Its address is empty if that end of the socket has none.
template <typename Ask>
Listener end_of(int socket, Ask ask) {
  SocketAddress address{.local = {}};
  socklen_t size = sizeof address;
  Listener end{.type = option_of(socket, SO_TYPE)};
  if (ask(socket, &address.any, &size) != 0) return end;
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (address.any.sa_family == AF_INET) {
    end.address = ::inet_ntop(AF_INET, &address.v4.sin_addr, text.data(), text.size());
    end.port = ntohs(address.v4.sin_port);
  } else if (address.any.sa_family == AF_INET6) {
    end.address = ::inet_ntop(AF_INET6, &address.v6.sin6_addr, text.data(), text.size());
    if (end.address.starts_with("::ffff:")) end.address.erase(0, std::strlen("::ffff:"));
    end.port = ntohs(address.v6.sin6_port);
  } else if (address.any.sa_family == AF_UNIX && size > sizeof(sa_family_t)) {
    const std::string name(address.local.sun_path,
                           std::min(size - sizeof(sa_family_t), sizeof address.local.sun_path));
    if (name[0] == '\0') end.address = "@" + name.substr(1);
    if (name[0] == '/') end.address = name.substr(0, name.find('\0'));
  }
  return end;
}

// The inode of a Unix socket's other end; 0 if it has none, or is another kind of socket.
std::uint32_t peer_of(int diagnosis, std::uint32_t inode) {
  const struct {
    nlmsghdr header;
    unix_diag_req body;
  } request{{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST},
            {AF_UNIX, 0, 0, ~0U, inode, UDIAG_SHOW_PEER, {~0U, ~0U}}};
  struct {
    nlmsghdr header;
    unix_diag_msg body;
    rtattr attribute;
    std::uint32_t peer;
  } reply{};
  if (::send(diagnosis, &request, sizeof request, 0) < 0 ||
      ::recv(diagnosis, &reply, sizeof reply, 0) < 0)
    return 0;
  return reply.header.nlmsg_type == SOCK_DIAG_BY_FAMILY &&
                 reply.attribute.rta_type == UNIX_DIAG_PEER
             ? reply.peer
             : 0;
}

}  // namespace

std::set<std::string> outer_unix_sockets(const std::vector<pid_t>& tree) {
  constexpr std::string_view kPrefix = "socket:[";
  std::set<std::uint32_t> inodes;
  for (const pid_t pid : tree) {
    for (const OpenFile& file : open_files_of(pid)) {
      if (!file.target.starts_with(kPrefix)) continue;
      inodes.insert(static_cast<std::uint32_t>(
          leading_number(file.target.substr(kPrefix.size())).value_or(0)));
    }
  }
  if (inodes.empty()) return {};
  // A socket is known only in the network namespace that it was made in: the job's, or ours.
  std::vector<UniqueFd> diagnoses;
  const auto open = [&] {
    diagnoses.emplace_back(::socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG));
  };
  open();
  if (!share_namespace(tree[0], ::getpid(), "net")) Namespaces::of(tree[0]).run(open);
  std::set<std::string> outer;
  for (const UniqueFd& diagnosis : diagnoses) {
    for (const std::uint32_t inode : inodes) {
      const std::uint32_t peer = peer_of(diagnosis.get(), inode);
      if (peer != 0 && !inodes.contains(peer)) outer.insert(fmt::format("{}{}]", kPrefix, inode));
    }
  }
  return outer;
}

bool has_loopback() {
  const UniqueFd socket(::socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ - 1);
  return ::ioctl(socket.get(), SIOCGIFFLAGS, &request) != 0 || (request.ifr_flags & IFF_UP) != 0;
}

JobSockets find_sockets(const std::vector<pid_t>& tree) {
  JobSockets found;
  std::set<Listener> listeners;
  std::set<std::pair<Listener, Listener>> connections;
  for (const pid_t pid : tree) {
    for (const OpenFile& file : open_files_of(pid)) {
      if (!file.target.starts_with("socket:")) continue;
      const UniqueFd socket = copy_descriptor(pid, file.fd);
      const Listener near = end_of(socket.get(), ::getsockname);
      if (near.address.empty()) continue;
      found.has_internet_sockets |= option_of(socket.get(), SO_DOMAIN) != AF_UNIX;
      if (option_of(socket.get(), SO_ACCEPTCONN) != 0) listeners.insert(near);
      if (near.port == 0 || near.type != SOCK_STREAM) continue;
      const Listener far = end_of(socket.get(), ::getpeername);
      connections.emplace(near, far);
      found.talks_to_itself = found.talks_to_itself || connections.contains({far, near});
    }
  }
  found.listeners.assign(listeners.begin(), listeners.end());
  return found;
}

}  // namespace ckpt
