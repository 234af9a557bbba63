// The addresses that the job listens at, and needs again.

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "core/base/wait.h"
#include "core/os/ip_address.h"
#include "core/os/socket_diagnostics.h"
#include "core/os/time_wait.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace listeners {

bool is_socket_file(const Listener& listener) { return listener.address.starts_with('/'); }

socklen_t fill(SocketAddress& address, const Listener& listener) {
  if (listener.port == 0) {
    address.local.sun_family = AF_UNIX;
    const std::size_t size =
        listener.address.copy(address.local.sun_path, sizeof address.local.sun_path);
    return static_cast<socklen_t>(sizeof(sa_family_t) + size);
  }
  address = socket_address_of(listener.address, listener.port);
  return sizeof address.v6;
}

// Why it could not be bound: EADDRINUSE, EADDRNOTAVAIL, or 0.
int bind_error_of(const Listener& listener) {
  // A trial bind would take the name itself, and a program that another thread is just starting
  // would keep it for a while.
  if (listener.address.starts_with('@'))
    return SocketDiagnostics().has_abstract_name(listener) ? EADDRINUSE : 0;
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

bool is_blocked_by_time_wait(const Listener& listener) {
  return listener.port != 0 && listener.type == SOCK_STREAM &&
         bind_error_of(listener) == EADDRINUSE && has_only_time_wait_connections(listener.port);
}

// The entry of a directory like /tmp that is this socket's file, or holds it and only other
// sockets. A clone can do without the original's.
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

// A blocker for each that is in use, or absent, in the calling thread's network namespace.
std::vector<Blocker> taken_addresses(const std::vector<Listener>& listeners) {
  std::vector<Blocker> blockers;
  for (const Listener& listener : listeners) {
    if (is_blocked_by_time_wait(listener)) continue;
    const int bind_error = bind_error_of(listener);
    if (bind_error == EADDRNOTAVAIL) {
      blockers.push_back(
          {0,
           fmt::format("the job listens at {}, which is not an address of this host",
                       listener.address),
           "Add that address, or add --clone. A job that listens at 0.0.0.0 runs anywhere, "
           "and so does one that is started with GLOO_SOCKET_IFNAME=lo and NCCL_SOCKET_IFNAME=lo.",
           ErrorId::kNetworkUnusable});
    }
    if (bind_error != EADDRINUSE) continue;
    const std::string name = listener.port == 0
                                 ? "the socket " + listener.address
                                 : fmt::format("port {} of {}", listener.port, listener.address);
    blockers.push_back({0, fmt::format("the job listens at {}, which is in use", name),
                        is_socket_file(listener) && !temporary_entry_of(listener)
                            ? "End the program that has it. --clone works only with socket files "
                              "in a directory like /tmp."
                            : "If the job is still running, add --clone to run a copy beside it. "
                              "Otherwise end the program that has the address.",
                        ErrorId::kAddressInUse});
  }
  return blockers;
}

// A socket that an activator such as systemd keeps for the job, to be used in place of a new one.
struct Handed {
  const ListeningSocket& wanted;
  UniqueFd socket;
};

// It is one that this command has inherited, or the very one that the job had.
std::vector<Handed> handed_sockets(const RestoreScope& scope) {
  std::vector<const ListeningSocket*> missing;
  for (const ListeningSocket& wanted : scope.manifest.listening_sockets) {
    if (scope.original == Original::kIsGone && bind_error_of(wanted.at) == EADDRINUSE)
      missing.push_back(&wanted);
  }
  std::vector<Handed> found;
  const auto search = [&](pid_t pid, bool must_be_same) {
    for (const OpenFile& file : missing.empty() ? std::vector<OpenFile>() : open_files_of(pid)) {
      std::erase_if(missing, [&](const ListeningSocket* wanted) {
        const bool is_inherited =
            file.target.starts_with("socket:") && (file.flags & O_CLOEXEC) == 0;
        if (must_be_same ? file.target != wanted->id : !is_inherited) return false;
        UniqueFd copy = copy_descriptor(pid, file.fd);
        const JobSocket socket = examine_socket(file, copy.get());
        if (socket.near != wanted->at || !JobSockets().is_listener(socket)) return false;
        found.push_back({*wanted, std::move(copy)});
        return true;
      });
    }
  };
  search(::getpid(), false);
  for (const pid_t pid : missing.empty() ? std::vector<pid_t>() : all_processes()) {
    // One that runs the job's own command is the original, or a part of it.
    if (std::ranges::count(scope.manifest.processes, command_of(pid), &ProcessInfo::command) == 0)
      search(pid, true);
  }
  return found;
}

class HandedOver final : public Rebuild {
 public:
  explicit HandedOver(const RestoreScope& scope) : scope_(scope) {}

  void place_within(const Namespaces& /*namespaces*/, StandIns& stand_ins) override {
    handed_ = handed_sockets(scope_);
    for (const auto& [wanted, socket] : handed_) {
      ::fcntl(socket.get(), F_SETFL, wanted.flags & O_NONBLOCK);
      stand_ins.by_descriptor.push_back({wanted.pid, wanted.fd, socket.get()});
    }
  }

 private:
  const RestoreScope& scope_;
  std::vector<Handed> handed_;
};

void place_listeners(const RestoreScope& scope, Namespaces::Plan& plan, Blockers& blockers) {
  const Manifest& manifest = scope.manifest;
  std::set<Listener> handed;
  for (const Handed& one : handed_sockets(scope)) handed.insert(one.wanted.at);
  std::vector<Listener> exposed;
  for (const Listener& listener : manifest.listeners) {
    if (handed.contains(listener)) continue;
    const auto entry = plan.isolated ? temporary_entry_of(listener) : std::nullopt;
    const auto is_within = [&](const NeededFile& file) {
      return (file.path + "/").starts_with((*entry / "").native());
    };
    if (listener.port != 0) plan.addresses.insert(listener.address);
    if (entry && std::ranges::none_of(manifest.needed_files, is_within)) {
      plan.hidden.insert(*entry);
    } else if (!plan.isolated || plan.network || is_socket_file(listener)) {
      exposed.push_back(listener);
    }
  }
  Namespaces::create({.network = plan.network}).run([&] {
    blockers.add(taken_addresses(exposed));
  });
}

// Programs remove these as they end.
void make_socket_directories(const std::vector<Listener>& listeners, uid_t owner) {
  for (const Listener& listener : listeners) {
    const Path directory = Path(listener.address).parent_path();
    if (is_socket_file(listener) && ::access(directory.c_str(), F_OK) != 0) {
      open_or_make_directory(directory, owner);
    }
  }
}

void free_port(const Listener& listener, Duration patience, const Cancellation& cancellation) {
  const std::string subject = fmt::format("closed connections to leave port {}", listener.port);
  const Clock::time_point start = Clock::now();
  const auto is_free = [&] {
    if (!is_blocked_by_time_wait(listener)) return true;
    end_time_wait_connections(listener.port);
    if (!is_blocked_by_time_wait(listener)) return true;
    if (Clock::now() - start <= patience || cancellation.is_requested()) return false;
    throw Error(Outcome::kUndone, "gave up waiting for " + subject,
                "`ss -tan` shows them. Try again once they are gone, or add --clone.",
                ErrorId::kTimeout);
  };
  poll_until(is_free, subject, cancellation, 10 * kPollInterval);
}

void describe(const JobResources& resources, Manifest& manifest) {
  manifest.listeners = resources.sockets.listeners();
  for (const JobSocket& socket : resources.sockets.all) {
    if (resources.sockets.is_listener(socket))
      manifest.listening_sockets.push_back(
          {inner_id(socket.pid), socket.fd, socket.flags, socket.target, socket.near});
  }
}

void check_restore(const RestoreCheck& check) {
  check.blockers.attempt([&] { place_listeners(check, check.plan, check.blockers); });
}

void prepare_restore(const Manifest& manifest, Duration patience,
                     const Cancellation& cancellation) {
  make_socket_directories(manifest.listeners, manifest.processes[0].uid);
  for (const Listener& listener : manifest.listeners) free_port(listener, patience, cancellation);
}

}  // namespace listeners

const Kind kListeners = {.describe = listeners::describe,
                         .check_restore = listeners::check_restore,
                         .prepare_restore = listeners::prepare_restore,
                         .rebuild = make<listeners::HandedOver>};

}  // namespace ckpt::kinds
