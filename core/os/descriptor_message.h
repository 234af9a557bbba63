#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>

// This depends on libc alone, so that the probe can use it.
namespace ckpt {

/// One byte, and room for a descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

/// False, with errno set, on failure.
inline bool try_send_descriptor(int socket, int fd) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  *rights = {CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS};
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  return ::sendmsg(socket, &message.header, MSG_NOSIGNAL) == 1;
}

}  // namespace ckpt
