#pragma once

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>

// CRIU takes an empty message in a Unix socket for the end of the queue, and drops the rest. Unless
// it is the first, the kernel shows such a message only once, and that is to CRIU. So the probe
// leaves a mark on the socket, for this save and the later ones. The mark is a time of
// modification, which sockets have no other use for.
namespace ckpt::probe {

inline constexpr timespec kEmptyMessageMark{1, 123'456'789};

inline bool set_socket_time(int socket, timespec time) {
  const std::array<timespec, 2> times = {{{0, UTIME_OMIT}, time}};
  return ::futimens(socket, times.data()) == 0;
}

inline bool has_empty_message_mark(int socket) {
  struct stat status {};
  return ::fstat(socket, &status) == 0 && status.st_mtim.tv_sec == kEmptyMessageMark.tv_sec &&
         status.st_mtim.tv_nsec == kEmptyMessageMark.tv_nsec;
}

/// Call when a peek has given no bytes. False if that is only the end of a connection.
inline bool has_peeked_empty_message(int socket) {
  const auto option = [&](int name) {
    int value = 0;
    socklen_t size = sizeof value;
    ::getsockopt(socket, SOL_SOCKET, name, &value, &size);
    return value;
  };
  if (option(SO_DOMAIN) != AF_UNIX || option(SO_TYPE) == SOCK_STREAM) return false;
  pollfd state{socket, POLLRDHUP, 0};
  ::poll(&state, 1, 0);
  if (option(SO_TYPE) == SOCK_DGRAM || (state.revents & POLLRDHUP) == 0) return true;
  int unread = 0;
  return ::ioctl(socket, FIONREAD, &unread) == 0 && unread > 0 && option(SO_PEEK_OFF) < unread;
}

inline ssize_t recvmsg_with_mark(int socket, msghdr* message, int flags) {
  const ssize_t count = ::recvmsg(socket, message, flags);
  if (count != 0 || (flags & MSG_PEEK) == 0 || !has_peeked_empty_message(socket)) return count;
  return set_socket_time(socket, kEmptyMessageMark) ? 0 : -1;
}

}  // namespace ckpt::probe
