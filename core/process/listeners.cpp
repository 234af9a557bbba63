#include "core/process/listeners.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/wait.h"
#include "core/os/time_wait.h"
#include "core/os/socket_address.h"

namespace ckpt {

namespace {

socklen_t fill(SocketAddress& address, const Listener& listener) {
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
  SocketAddress address{.local = {}};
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

}  // namespace

bool is_socket_file(const Listener& listener) { return listener.address.starts_with('/'); }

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

void free_ports(const std::vector<Listener>& listeners, Duration patience) {
  for (const Listener& listener : listeners) {
    const std::string subject = fmt::format("closed connections to leave port {}", listener.port);
    for (WaitNotice notice(subject); is_held_by_the_past(listener); notice.tick()) {
      end_lingering_connections(listener.port);
      if (!is_held_by_the_past(listener)) break;
      throw_if_interrupted();
      if (notice.stalled_for() > patience) {
        throw Error(Outcome::kUndone, "gave up waiting for " + subject,
                    "`ss -tan` shows them. Try again once they are gone, or add --clone.");
      }
      std::this_thread::sleep_for(10 * kPollInterval);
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
