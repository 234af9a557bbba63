#include "core/os/unix_socket.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "core/base/error.h"
#include "core/os/descriptor_message.h"

namespace ckpt {
namespace {

UniqueFd new_socket(int type = SOCK_STREAM) {
  return UniqueFd(::socket(AF_UNIX, type | SOCK_CLOEXEC, 0));
}

template <typename Call>
bool at_address(Call call, const UniqueFd& socket, const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return socket && call(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
}

}  // namespace

UniqueFd listen_in(const Path& directory, const std::string& name, int type) {
  const UniqueFd handle = open_file(directory, O_PATH | O_DIRECTORY);
  UniqueFd socket = new_socket(type);
  if (!at_address(::bind, socket, fmt::format("/proc/self/fd/{}/{}", handle.get(), name)) ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw os_error("listen at " + (directory / name).string(), errno);
  }
  return socket;
}

UniqueFd connect_here(const std::string& name) {
  UniqueFd socket = new_socket();
  return at_address(::connect, socket, name) ? std::move(socket) : UniqueFd();
}

UniqueFd accept_from(int listener) {
  UniqueFd connection(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
  if (!connection) throw os_error("accept a local connection", errno);
  return connection;
}

std::pair<UniqueFd, UniqueFd> make_socket_pair(int type) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, type | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw os_error("create a socket", errno);
  return {UniqueFd(ends[0]), UniqueFd(ends[1])};
}

bool send_datagram(const std::string& address, const std::string& message) {
  sockaddr_un to{.sun_family = AF_UNIX};
  const std::size_t length = address.copy(to.sun_path, sizeof to.sun_path);
  if (address.starts_with('@')) to.sun_path[0] = '\0';
  const UniqueFd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ::sendto(socket.get(), message.data(), message.size(), MSG_NOSIGNAL,
                  reinterpret_cast<sockaddr*>(&to), offsetof(sockaddr_un, sun_path) + length) >= 0;
}

void send_descriptor(int socket, int fd) {
  if (!try_send_descriptor(socket, fd)) throw os_error("send a descriptor", errno);
}

UniqueFd receive_descriptor(int socket) {
  DescriptorMessage message;
  const ssize_t count = ::recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC);
  const cmsghdr* rights = count == 1 ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) {
    throw os_error("receive a descriptor", count < 0 ? errno : count == 0 ? EPIPE : EMFILE);
  }
  int fd = -1;
  std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
  return UniqueFd(fd);
}

}  // namespace ckpt
