#pragma once

#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <string_view>
#include <utility>

#include "core/probe/diversion.h"

// CRIU asks for the file of a socket, reads its path, and fails unless that ends with the relative
// name that the socket was bound by. Here it does. ckpt puts the true path in the snapshot.
namespace ckpt::probe {

inline sockaddr_un relative_name{};

/// Call for each ioctl of CRIU's.
inline void notice_socket_file(int fd, unsigned long request) {
  if (request != SIOCPROTOPRIVATE) return;  // SIOCUNIXFILE
  socklen_t size = sizeof relative_name - 1;
  relative_name = {};
  ::getsockname(fd, reinterpret_cast<sockaddr*>(&relative_name), &size);
  if (relative_name.sun_path[0] == '/') relative_name = {};
}

inline ssize_t readlink_with_name(const char* link, char* path, std::size_t size) {
  const ssize_t length = ::readlink(link, path, size);
  if (length < 0 || relative_name.sun_path[0] == '\0') return length;
  const sockaddr_un address = std::exchange(relative_name, {});
  const char* name = address.sun_path + (std::strncmp(address.sun_path, "./", 2) == 0 ? 2 : 0);
  std::array<char, sizeof address + 1> ending{};
  const int added = std::snprintf(ending.data(), ending.size(), "/%s", name);
  std::string_view found(path, length);
  if (found.ends_with(" (deleted)")) found.remove_suffix(std::strlen(" (deleted)"));
  if (found.ends_with(ending.data()) || static_cast<std::size_t>(length + added) > size)
    return length;
  std::memcpy(path + length, ending.data(), added);
  return length + added;
}

}  // namespace ckpt::probe
