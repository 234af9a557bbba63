#include "core/process/sockets.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <set>

#include "core/os/namespaces.h"
#include "core/os/procfs.h"
#include "core/os/socket_address.h"
#include "core/os/socket_diagnostics.h"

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

// While a socket is being passed, no process has it, and its peer seems to lead outside. The kernel
// tells only that some descriptor is in flight, so every pair that the job made itself may be that.
void keep_pairs_in_flight(const DescriptorTables& tables, std::set<std::string>& outer) {
  std::set<pid_t> pids;
  for (const DescriptorTable& table : tables) pids.insert(table.pid);
  std::set<std::string> own_pairs;
  for (const auto& [pid, files] : tables) {
    for (const OpenFile& file : files) {
      if (!outer.contains(file.target)) continue;
      ucred maker{};
      socklen_t size = sizeof maker;
      ::getsockopt(copy_descriptor(pid, file.fd).get(), SOL_SOCKET, SO_PEERCRED, &maker, &size);
      if (pids.contains(maker.pid)) own_pairs.insert(file.target);
    }
  }
  if (own_pairs.empty()) return;
  for (const auto& [pid, files] : tables) {
    for (const OpenFile& file : files) {
      if (!file.target.starts_with("socket:")) continue;
      if (keyed_number(proc_path(pid, fmt::format("fdinfo/{}", file.fd)), "scm_fds") > 0U)
        std::erase_if(outer, [&](const std::string& one) { return own_pairs.contains(one); });
    }
  }
}

}  // namespace

std::set<std::string> outer_unix_sockets(const DescriptorTables& tables) {
  constexpr std::string_view kPrefix = "socket:[";
  std::set<std::uint32_t> inodes;
  for (const auto& [pid, files] : tables) {
    for (const OpenFile& file : files) {
      if (!file.target.starts_with(kPrefix)) continue;
      inodes.insert(static_cast<std::uint32_t>(
          leading_number(file.target.substr(kPrefix.size())).value_or(0)));
    }
  }
  if (inodes.empty()) return {};
  // A socket is known only in the network namespace that it was made in: the job's, or ours.
  std::vector<SocketDiagnostics> networks;
  const auto open = [&] { networks.emplace_back(); };
  const pid_t root = tables[0].pid;
  open();
  if (!share_namespace(root, ::getpid(), "net")) Namespaces::of(root).run(open);
  std::set<std::string> outer;
  for (SocketDiagnostics& network : networks) {
    for (const std::uint32_t inode : inodes) {
      const std::uint32_t peer = network.unix_peer_of(inode);
      if (peer != 0 && !inodes.contains(peer)) outer.insert(fmt::format("{}{}]", kPrefix, inode));
    }
  }
  keep_pairs_in_flight(tables, outer);
  return outer;
}

JobSockets find_sockets(const DescriptorTables& tables) {
  JobSockets found;
  std::set<Listener> listeners;
  std::set<std::pair<Listener, Listener>> connections;
  for (const auto& [pid, files] : tables) {
    for (const OpenFile& file : files) {
      if (!file.target.starts_with("socket:")) continue;
      const UniqueFd socket = copy_descriptor(pid, file.fd);
      const Listener near = end_of(socket.get(), ::getsockname);
      if (near.address.empty()) continue;
      found.has_internet_sockets |= option_of(socket.get(), SO_DOMAIN) != AF_UNIX;
      if (option_of(socket.get(), SO_ACCEPTCONN) != 0) listeners.insert(near);
      if (near.port == 0 || near.type != SOCK_STREAM) continue;
      const Listener far = end_of(socket.get(), ::getpeername);
      connections.emplace(near, far);
      found.has_inner_connections =
          found.has_inner_connections || connections.contains({far, near});
    }
  }
  found.listeners.assign(listeners.begin(), listeners.end());
  return found;
}

}  // namespace ckpt
