#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <vector>

#include "core/tracker/protocol.h"

// Messages with descriptors on a SOCK_SEQPACKET socket, for both ends of a session.
namespace ckpt::tracker {

using ControlBuffer = std::array<cmsghdr, 2 + kDescriptorsMax * sizeof(int) / sizeof(cmsghdr)>;

template <typename Descriptor>
std::vector<int> numbers_of(const std::vector<Descriptor>& descriptors) {
  std::vector<int> numbers;
  numbers.reserve(descriptors.size());
  for (const Descriptor& descriptor : descriptors) numbers.push_back(descriptor.get());
  return numbers;
}

/// Takes at most kDescriptorsMax descriptors, and never waits. False, with errno set, on failure.
template <typename Message>
bool send_message(int socket, const Message& message, std::span<const int> descriptors = {}) {
  iovec part{const_cast<Message*>(&message), sizeof message};
  ControlBuffer control{};
  msghdr header{.msg_iov = &part, .msg_iovlen = 1};
  if (!descriptors.empty()) {
    control[0] = {CMSG_LEN(descriptors.size_bytes()), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(&control[1], descriptors.data(), descriptors.size_bytes());
    header.msg_control = control.data();
    header.msg_controllen = CMSG_SPACE(descriptors.size_bytes());
  }
  return ::sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT) == sizeof message;
}

/// Adds what came with the message to `descriptors`, whose elements own them. False at the end.
template <typename Message, typename Descriptor>
bool receive_message(int socket, Message& message, std::vector<Descriptor>& descriptors,
                     int flags = 0) {
  iovec part{&message, sizeof message};
  ControlBuffer control{};
  msghdr header{nullptr, 0, &part, 1, control.data(), sizeof control};
  ssize_t size = 0;
  do {
    size = ::recvmsg(socket, &header, flags | MSG_CMSG_CLOEXEC);
  } while (size < 0 && errno == EINTR);
  if (size > 0 && header.msg_controllen > 0 && control[0].cmsg_type == SCM_RIGHTS) {
    const Bytes numbers = std::as_bytes(std::span(control)).first(control[0].cmsg_len);
    for (std::size_t at = sizeof(cmsghdr); at < numbers.size(); at += sizeof(int))
      descriptors.emplace_back(load<int>(numbers.subspan(at)));
  }
  return size > 0;
}

}  // namespace ckpt::tracker
