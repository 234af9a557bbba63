// What waits in the kernel for the job to read it, and is not saved.

#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "core/os/socket_diagnostics.h"
#include "core/os/unix_socket.h"
#include "core/probe/empty_messages.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace queues {

using enum Blocker::Weight;

bool is_readable(int fd) {
  pollfd state{fd, POLLIN, 0};
  return ::poll(&state, 1, 0) > 0 && (state.revents & POLLIN) != 0;
}

bool has_input(pid_t pid, int fd) { return is_readable(copy_descriptor(pid, fd).get()); }

// To look past the first message would disturb the peeks of a job that runs. Of the others, this
// knows only what a dump has come across.
bool has_empty_message(int socket) {
  const bool is_marked = probe::has_empty_message_mark(socket);
  if (!is_readable(socket)) {
    if (is_marked) probe::set_socket_time(socket, {});
    return false;
  }
  int unread = 0;
  if (is_marked || ::ioctl(socket, FIONREAD, &unread) != 0 || unread > 0) return is_marked;
  // The job may have read its message just now. A peek tells, unless it would move the job's
  // offset.
  return (option_of(socket, SO_PEEK_OFF) >= 0 ||
          ::recv(socket, nullptr, 0, MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT) == 0) &&
         probe::has_peeked_empty_message(socket);
}

void check_messages(const SaveCheck& check, const JobSocket& socket) {
  if (socket.near.type == SOCK_STREAM || socket.is_listening ||
      check.resources.sockets.outer.contains(socket.target) ||
      !has_empty_message(copy_descriptor(socket.pid, socket.fd).get()))
    return;
  check.blockers.add({socket.pid,
                      fmt::format("process {} has an empty message in a Unix socket (fd {}), which "
                                  "would be lost with those behind it",
                                  socket.pid, socket.fd),
                      "Run the command again once it has read all that waits there.",
                      ErrorId::kUnreadDatagrams, kDiffers});
}

// Whether the job has connected to `listener`, and has no end that was accepted from there.
bool awaits_itself(const JobSockets& sockets, const JobSocket& listener) {
  return std::ranges::any_of(sockets.all, [&](const JobSocket& client) {
    return client.protocol == IPPROTO_TCP && !client.is_inner &&
           client.far.port == listener.near.port &&
           (client.far.address == client.near.address || client.far.address.starts_with("127."));
  });
}

void check_socket(const SaveCheck& check, const JobSocket& socket) {
  const pid_t pid = socket.pid;
  if (socket.has_outer_peer()) {
    check.blockers.add({0, "the job's TCP connections to the outside are not saved",
                        "A restored job finds them closed, and must connect again. For a restore "
                        "on this host, `save --stop --keep-connections 10m` holds them open.",
                        ErrorId::kOuterConnections, kWarns});
  }
  if (socket.domain == AF_UNIX) return check_messages(check, socket);
  if (!socket.has_input || socket.is_inner) return;
  if (socket.domain == AF_NETLINK) {
    check.blockers.add(undumpable({.fd = socket.fd, .pid = pid},
                                  "a netlink socket with unread messages",
                                  "Have the job read them, or close that socket."));
  } else if (socket.is_listening && awaits_itself(check.resources.sockets, socket)) {
    check.blockers.add({pid,
                        fmt::format("process {} has yet to accept the job's own connection to port "
                                    "{}, which would come back closed",
                                    pid, socket.near.port),
                        "Run the command again once it has.", ErrorId::kUnacceptedConnection,
                        kDiffers});
  } else if (socket.is_listening) {
    check.blockers.add(
        {pid, fmt::format("connections that wait at port {} are not saved", socket.near.port),
         "Their clients must connect again.", ErrorId::kWaitingConnections, kWarns});
  } else if (socket.near.type != SOCK_STREAM) {
    check.blockers.add(
        {pid,
         fmt::format("the unread datagrams of process {} (fd {}) are not saved", pid, socket.fd),
         "To a restored job, they seem lost on the network.", ErrorId::kUnreadDatagrams, kWarns});
  }
}

void check_queues(const SaveCheck& check) {
  for (const JobSocket& socket : check.resources.sockets.all) check_socket(check, socket);
  std::set<std::string> outer;
  for (const Attachment& attachment : check.resources.attachments) {
    const bool is_pipe = attachment.kind == Attachment::Kind::kPipe;
    // A container's input is its runtime's, and nothing can be put before it.
    const bool is_kept = (is_pipe || !attachment.unread.empty()) && !check.resources.is_container;
    if (!is_kept && (is_pipe || attachment.kind == Attachment::Kind::kSocket))
      outer.insert(attachment.id);
  }
  for (const OpenFile& file : all_files(check.resources.descriptors)) {
    const pid_t pid = file.pid;
    const bool is_watch =
        file.target == "anon_inode:inotify" || file.target == "anon_inode:[fanotify]";
    if (is_watch && has_input(pid, file.fd)) {
      check.blockers.add({pid,
                          fmt::format("process {} has unread events about files (fd {}), which "
                                      "would be lost",
                                      pid, file.fd),
                          "Run the command again once it has read them.", ErrorId::kQueuedEvents,
                          kDiffers});
    } else if ((file.flags & O_ACCMODE) != O_WRONLY && outer.erase(file.target) > 0 &&
               has_input(pid, file.fd)) {
      check.blockers.add({pid,
                          fmt::format("the unread input that process {} has from outside the job "
                                      "(fd {}) is not saved",
                                      pid, file.fd),
                          "A restored job is no longer connected to its sender.",
                          ErrorId::kUnreadInput, kWarns});
    }
  }
}

// CRIU cannot read what was sent to a Unix connection that has yet to be accepted.
void check_waiting_clients(const SaveCheck& check) {
  const std::vector<JobSocket>& sockets = check.resources.sockets.all;
  const auto has_clients = [](const JobSocket& one) {
    return one.domain == AF_UNIX && one.is_listening && one.has_input;
  };
  if (std::ranges::none_of(sockets, has_clients) || check.resources.attachments_failure) return;
  std::multimap<std::uint32_t, std::uint32_t> waiting;
  Namespaces::of(check.root()).run([&] { waiting = SocketDiagnostics().waiting_unix_clients(); });
  const auto in_job = [&](std::uint32_t inode) {
    return std::ranges::find(sockets, fmt::format("socket:[{}]", inode), &JobSocket::target);
  };
  for (const auto& [listener_inode, client_inode] : waiting) {
    const auto listener = in_job(listener_inode);
    if (listener == sockets.end()) continue;
    int unsent = 0;
    if (const auto client = in_job(client_inode); client != sockets.end())
      ::ioctl(copy_descriptor(client->pid, client->fd).get(), TIOCOUTQ, &unsent);
    if (client_inode != 0 && unsent == 0) continue;
    check.blockers.add(undumpable_now({.fd = listener->fd, .pid = listener->pid},
                                      "a listener with a waiting client that has written or closed",
                                      "accepted it"));
  }
}

}  // namespace queues

const Kind kQueues = {.check_job = queues::check_waiting_clients,
                      .check_queues = queues::check_queues};

}  // namespace ckpt::kinds
