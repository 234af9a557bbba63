#include "core/process/sockets.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <set>

#include "core/process/procfs.h"

namespace ckpt {

namespace {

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

bool is_taken(const Listener& listener) {
  Address address{.local = {}};
  const socklen_t size = fill(address, listener);
  if (is_socket_file(listener)) {
    // A live socket of another type says so, without its owner noticing.
    const int other_type = listener.type == SOCK_DGRAM ? SOCK_STREAM : SOCK_DGRAM;
    const UniqueFd probe(::socket(AF_UNIX, other_type | SOCK_CLOEXEC, 0));
    return ::connect(probe.get(), &address.any, size) != 0 && errno == EPROTOTYPE;
  }
  const UniqueFd probe(::socket(address.any.sa_family, listener.type | SOCK_CLOEXEC, 0));
  const int yes = 1;
  ::setsockopt(probe.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  ::setsockopt(probe.get(), IPPROTO_IPV6, IPV6_V6ONLY, &yes, sizeof yes);
  return ::bind(probe.get(), &address.any, size) != 0 && errno == EADDRINUSE;
}

}  // namespace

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
    if (!is_taken(listener)) continue;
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
