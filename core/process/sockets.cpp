#include "core/process/sockets.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <set>

#include "core/base/wait.h"
#include "core/process/lingering.h"
#include "core/process/namespaces.h"
#include "core/process/procfs.h"

namespace ckpt {

namespace {

constexpr std::chrono::seconds kLingerTimeMax(70);

union Address {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
  sockaddr_un local;
};

int option_of(int socket, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  ::getsockopt(socket, SOL_SOCKET, name, &value, &size);
  return value;
}

// Its address is empty if that end of the socket has none.
template <typename Ask>
Listener end_of(int socket, Ask ask) {
  Address address{.local = {}};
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

socklen_t fill(Address& address, const Listener& listener) {
  if (listener.port == 0) {
    address.local.sun_family = AF_UNIX;
    const std::size_t size =
        listener.address.copy(address.local.sun_path, sizeof address.local.sun_path);
    if (listener.address.starts_with('@')) address.local.sun_path[0] = '\0';
    return static_cast<socklen_t>(sizeof(sa_family_t) + size);
  }
  if (::inet_pton(AF_INET, listener.address.c_str(), &address.v4.sin_addr) == 1) {
    address.v4.sin_family = AF_INET;
    address.v4.sin_port = htons(listener.port);
    return sizeof address.v4;
  }
  address.v6 = {AF_INET6, htons(listener.port)};
  ::inet_pton(AF_INET6, listener.address.c_str(), &address.v6.sin6_addr);
  return sizeof address.v6;
}

// Why it could not be bound: EADDRINUSE, EADDRNOTAVAIL, or 0.
int obstacle_to(const Listener& listener) {
  Address address{.local = {}};
  const socklen_t size = fill(address, listener);
  if (is_socket_file(listener)) {
    // A live socket of another type says so, without its owner noticing.
    const int other_type = listener.type == SOCK_DGRAM ? SOCK_STREAM : SOCK_DGRAM;
    const UniqueFd probe(::socket(AF_UNIX, other_type | SOCK_CLOEXEC, 0));
    return ::connect(probe.get(), &address.any, size) != 0 && errno == EPROTOTYPE ? EADDRINUSE : 0;
  }
  const UniqueFd probe(::socket(address.any.sa_family, listener.type | SOCK_CLOEXEC, 0));
  const int yes = 1;
  ::setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  ::setsockopt(probe.get(), IPPROTO_IPV6, IPV6_V6ONLY, &yes, sizeof yes);
  if (::bind(probe.get(), &address.any, size) == 0) return 0;
  // CRIU can bind an IPv6 address that the host lacks.
  return errno == EADDRINUSE || (errno == EADDRNOTAVAIL && address.any.sa_family == AF_INET) ? errno
                                                                                             : 0;
}

bool is_held_by_the_past(const Listener& listener) {
  return listener.port != 0 && obstacle_to(listener) == EADDRINUSE &&
         has_only_lingering_connections(listener.port);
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

bool is_socket_file(const Listener& listener) { return listener.address.starts_with('/'); }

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

std::vector<Blocker> taken_addresses(const std::vector<Listener>& listeners) {
  std::vector<Blocker> blockers;
  for (const Listener& listener : listeners) {
    if (is_held_by_the_past(listener)) continue;
    const int obstacle = obstacle_to(listener);
    if (obstacle == EADDRNOTAVAIL) {
      blockers.push_back(
          {0,
           fmt::format("the job listens at {}, which is not an address of this host",
                       listener.address),
           "Add that address, or add --clone. A job that listens at 0.0.0.0 runs anywhere."});
    }
    if (obstacle != EADDRINUSE) continue;
    const std::string name = listener.port == 0
                                 ? "the socket " + listener.address
                                 : fmt::format("port {} of {}", listener.port, listener.address);
    blockers.push_back({0, fmt::format("the job listens at {}, which is in use", name),
                        is_socket_file(listener) && !temporary_entry_of(listener)
                            ? "End the program that has it. --clone works only with socket files "
                              "in a directory like /tmp."
                            : "If the job is still running, add --clone to run a copy beside it. "
                              "Otherwise end the program that has the address."});
  }
  return blockers;
}

void free_ports(const std::vector<Listener>& listeners) {
  for (const Listener& listener : listeners) {
    const std::string subject = fmt::format("closed connections to leave port {}", listener.port);
    for (WaitNotice notice(subject); is_held_by_the_past(listener); notice.tick()) {
      throw_if_interrupted();
      if (notice.stalled_for() > kLingerTimeMax) {
        throw Error(Outcome::kUndone, "gave up waiting for " + subject,
                    "`ss -tan` shows them. Restore again once they are gone, or add --clone.");
      }
      end_lingering_connections(listener.port);
      if (is_held_by_the_past(listener)) std::this_thread::sleep_for(10 * kPollInterval);
    }
  }
}

std::optional<Path> temporary_entry_of(const Listener& listener) {
  namespace fs = std::filesystem;
  if (!is_socket_file(listener)) return std::nullopt;
  std::error_code missing;
  Path entry = listener.address;
  while ((fs::status(entry.parent_path(), missing).permissions() & fs::perms::mask) !=
         (fs::perms::sticky_bit | fs::perms::all)) {
    if (entry == entry.root_path()) return std::nullopt;
    entry = entry.parent_path();
  }
  for (fs::recursive_directory_iterator file(entry, missing), last; file != last;
       file.increment(missing)) {
    if (file->is_regular_file(missing)) return std::nullopt;
  }
  return entry;
}

void make_socket_directories(const std::vector<Listener>& listeners, uid_t owner) {
  for (const Listener& listener : listeners) {
    const Path directory = Path(listener.address).parent_path();
    if (is_socket_file(listener) && ::access(directory.c_str(), F_OK) != 0) {
      open_or_make_directory(directory, owner);
    }
  }
}

}  // namespace ckpt
