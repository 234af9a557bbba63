#include "core/resources/sockets/sockets.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "core/os/ip_address.h"
#include "core/os/namespaces.h"
#include "core/os/procfs.h"
#include "core/os/socket_address.h"
#include "core/os/socket_diagnostics.h"
#include "core/os/unix_socket.h"

namespace ckpt {

namespace {

// Its address is empty if that end of the socket has none.
template <typename Ask>
Listener end_of(int socket, Ask ask) {
  SocketAddress address{.local = {}};
  socklen_t size = sizeof address;
  Listener end{.type = option_of(socket, SO_TYPE)};
  if (ask(socket, &address.any, &size) != 0) return end;
  if (address.any.sa_family == AF_INET) {
    end.address = ip_text(AF_INET, &address.v4.sin_addr);
    end.port = ntohs(address.v4.sin_port);
  } else if (address.any.sa_family == AF_INET6) {
    end.address = ip_text(AF_INET6, &address.v6.sin6_addr);
    end.port = ntohs(address.v6.sin6_port);
  } else if (address.any.sa_family == AF_UNIX) {
    const std::string name = name_in(address.local, size);
    if (name.starts_with('\0')) end.address = "@" + name.substr(1);
    if (name.starts_with('/')) end.address = name;
  }
  return end;
}

// As getpeername, but also for a connection that is being opened.
int get_peer_or_goal(int socket, sockaddr* address, socklen_t* size) {
  const tcp_info info = option_of(socket, TCP_INFO, tcp_info(), IPPROTO_TCP);
  if (info.tcpi_state != TCP_SYN_SENT) return ::getpeername(socket, address, size);
  *size = option_of(socket, SO_DOMAIN) == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERNAME, address, size);
}

std::string target_of(std::uint32_t inode) { return fmt::format("socket:[{}]", inode); }

bool is_made_by_job(const JobSocket& socket, const DescriptorTables& tables) {
  const auto maker = option_of<ucred>(copy_descriptor(socket.pid, socket.fd).get(), SO_PEERCRED);
  // A socket that was accepted or connected names its peer's process there, and a pair its maker.
  return std::ranges::count(tables, maker.pid, &DescriptorTable::pid) > 0;
}

// The kernel knows one name of a file. Programs put the others beside it, or where they work.
void find_paths(JobSocket& socket, int copy) {
  constexpr auto kNoUser = static_cast<uid_t>(-1);
  const UniqueFd file = file_of_socket(copy);
  if (!file) return;
  const struct stat status = stat_of(file.get());
  std::string last = link_target(path_through(file.get()));
  if (last.ends_with(" (deleted)")) last.resize(last.rfind(' '));
  const std::string& name = socket.name;
  const bool is_absolute = name.starts_with('/');
  const bool has_lost_name =
      !is_absolute && !last.ends_with("/" + name.substr(name.starts_with("./") ? 2 : 0));
  const bool is_connection = socket.near.type != SOCK_DGRAM && !socket.is_listening &&
                             option_of(copy, SO_PEERCRED, ucred{.uid = kNoUser}).uid != kNoUser;
  if (is_connection) return;
  socket.has_unusable_name = has_lost_name;
  if (status.st_nlink == 0) return;

  const std::string root = proc_path(socket.pid, "root");
  std::vector<std::string>& paths = socket.paths;
  const auto add_if_link = [&](const std::string& path) {
    if (paths.size() < status.st_nlink && std::ranges::count(paths, path) == 0 &&
        inode_of(lstat_of(root + path)) == inode_of(status))
      paths.push_back(path);
  };
  add_if_link(last);
  const bool is_in_place = is_absolute ? inode_of(stat_of(root + name)) == inode_of(status)
                                       : !paths.empty() && !has_lost_name;
  if (is_in_place && status.st_nlink == 1) return paths.clear();
  const Path beside = Path(last).parent_path();
  for (const Path& directory :
       {beside, beside.parent_path(), link_target(proc_path(socket.pid, "cwd"))}) {
    if (paths.size() == status.st_nlink) break;
    for (const std::string& entry : list_directory(root + directory.native()))
      add_if_link(directory / entry);
  }
  socket.has_unknown_link = paths.size() < status.st_nlink;
  if (paths.empty()) return;
  socket.has_unusable_name = paths[0].size() >= sizeof sockaddr_un().sun_path;
  socket.near.address = paths[0];
}

int unread_bytes(const UniqueFd& socket) {
  int count = 0;
  ::ioctl(socket.get(), FIONREAD, &count);
  return count;
}

// A peek can open the window, and the sender then delivers more. If the first peek were CRIU's, it
// would miss those bytes at both ends.
bool grows_when_peeked(const UniqueFd& socket) {
  const int before = unread_bytes(socket);
  // A peek would move the job's offset.
  if (before == 0 || option_of(socket.get(), SO_PEEK_OFF, -1) >= 0) return false;
  ::recv(socket.get(), nullptr, static_cast<std::size_t>(before),
         MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT);
  return unread_bytes(socket) > before;
}

}  // namespace

std::string name_in(const sockaddr_un& address, socklen_t size) {
  const std::string name(address.sun_path, std::min(minus_or_zero(size, sizeof address.sun_family),
                                                    sizeof address.sun_path));
  return name.starts_with('\0') ? name : name.substr(0, name.find('\0'));
}

UniqueFd file_of_socket(int socket) {
  return UniqueFd(::ioctl(socket, SIOCPROTOPRIVATE));  // SIOCUNIXFILE
}

JobSocket examine_socket(const OpenFile& file, int copy) {
  JobSocket socket{file.pid,
                   file.fd,
                   file.target,
                   option_of(copy, SO_DOMAIN),
                   option_of(copy, SO_PROTOCOL),
                   end_of(copy, ::getsockname)};
  if (socket.near.port != 0 && socket.near.type == SOCK_STREAM)
    socket.far = end_of(copy, get_peer_or_goal);
  socket.is_listening = option_of(copy, SO_ACCEPTCONN) != 0;
  pollfd state{copy, POLLIN, 0};
  socket.has_input = ::poll(&state, 1, 0) > 0 && (state.revents & POLLIN) != 0;
  socket.flags = file.flags;
  SocketAddress address{.local = {}};
  socklen_t size = sizeof address;
  if (socket.domain == AF_UNIX && ::getsockname(copy, &address.any, &size) == 0)
    socket.name = name_in(address.local, size);
  if (!socket.name.empty() && socket.name[0] != '\0') find_paths(socket, copy);
  return socket;
}

bool JobSockets::is_listener(const JobSocket& socket) const {
  const bool receives_datagrams =
      socket.near.type == SOCK_DGRAM && !outer.contains(socket.target) &&
      (socket.domain == AF_UNIX || (socket.protocol == IPPROTO_UDP && socket.near.port != 0));
  const bool is_deleted = socket.near.address.starts_with('/') &&
                          stat_of(proc_path(socket.pid, "root" + socket.near.address)).st_mode == 0;
  return !socket.near.address.empty() && !is_deleted && (socket.is_listening || receives_datagrams);
}

std::vector<Listener> JobSockets::listeners() const {
  std::set<Listener> found;
  for (const JobSocket& socket : all) {
    if (!is_listener(socket)) continue;
    found.insert(socket.near);
    for (const std::string& path : socket.paths) found.insert({path, 0, socket.near.type});
  }
  return {found.begin(), found.end()};
}

bool has_descriptors_in_flight(const DescriptorTables& tables) {
  return std::ranges::any_of(all_files(tables), [](const OpenFile& file) {
    return file.target.starts_with("socket:") && file.number("scm_fds") > 0;
  });
}

void settle_inner_connections(const JobSockets& sockets) {
  constexpr int kRoundsMax = 8;
  int grown = 1;
  for (int round = 0; round < kRoundsMax && grown > 0; ++round) {
    grown = 0;
    for (const JobSocket& socket : sockets.all) {
      if (socket.is_inner && grows_when_peeked(copy_descriptor(socket.pid, socket.fd))) ++grown;
    }
  }
}

JobSockets find_sockets(const DescriptorTables& tables) {
  JobSockets found;
  std::set<std::string> seen;
  std::set<std::pair<Listener, Listener>> connections;
  for (const OpenFile& file : all_files(tables)) {
    if (!file.target.starts_with("socket:") || seen.contains(file.target)) continue;
    const UniqueFd copy = copy_descriptor(file.pid, file.fd);
    // The job may have closed it, and used its number again.
    if (option_of(copy.get(), SO_TYPE) == 0) continue;
    seen.insert(file.target);
    const JobSocket& socket = found.all.emplace_back(examine_socket(file, copy.get()));
    found.has_internet_sockets |= socket.domain == AF_INET || socket.domain == AF_INET6;
    if (socket.far.port != 0) connections.emplace(socket.near, socket.far);
  }
  for (JobSocket& socket : found.all) {
    socket.is_inner = connections.contains({socket.far, socket.near});
    found.has_inner_connections |= socket.is_inner;
  }
  return found;
}

void find_outer_unix_sockets(const DescriptorTables& tables, JobSockets& sockets) {
  std::map<std::string, const JobSocket*> own;
  for (const JobSocket& socket : sockets.all) {
    if (socket.domain == AF_UNIX) own[socket.target] = &socket;
  }
  if (own.empty()) return;
  // A socket is known only in the network namespace that it was made in: the job's, or ours.
  std::map<std::uint32_t, std::uint32_t> peers;
  const auto ask = [&] { peers.merge(SocketDiagnostics().unix_peers()); };
  const pid_t root = tables[0].pid;
  ask();
  if (!share_namespace(root, ::getpid(), "net")) Namespaces::of(root).run(ask);

  const bool is_any_in_flight = has_descriptors_in_flight(tables);
  for (const auto& [inode, peer] : peers) {
    const auto socket = own.find(target_of(inode));
    if (socket == own.end() || own.contains(target_of(peer))) continue;
    if (is_made_by_job(*socket->second, tables)) {
      // While a socket is being passed, no process has it, and its peer seems to lead outside. The
      // kernel tells only that some descriptor is in flight, so it may be this one.
      if (is_any_in_flight) continue;
      sockets.far_ends_of_own_pairs.insert(target_of(peer));
    }
    sockets.outer[socket->first] = socket->second->near.type;
  }
}

}  // namespace ckpt
