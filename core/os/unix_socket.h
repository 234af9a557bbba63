#pragma once

#include <sys/socket.h>

#include <string>

#include "core/base/file.h"

namespace ckpt {

/// A listening socket named `name` in `directory`, whose path may be of any length.
UniqueFd listen_in(const Path& directory, const std::string& name, int type = SOCK_STREAM);
/// Connects to the socket `name` in the current directory. Empty if nobody listens.
UniqueFd connect_here(const std::string& name);
UniqueFd accept_from(int listener);
std::pair<UniqueFd, UniqueFd> make_socket_pair(int type = SOCK_STREAM);

/// `address` is a path, or "@" and an abstract name. False, with errno set, on failure.
bool send_datagram(const std::string& address, const std::string& message);

/// As getsockopt(2). It gives `value` back if the socket has no such option.
template <typename T = int>
T option_of(int socket, int name, T value = {}, int level = SOL_SOCKET) {
  socklen_t size = sizeof value;
  ::getsockopt(socket, level, name, &value, &size);
  return value;
}

/// Pass a descriptor along with one byte.
void send_descriptor(int socket, int fd);
UniqueFd receive_descriptor(int socket);

}  // namespace ckpt
