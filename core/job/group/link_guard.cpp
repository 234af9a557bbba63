#include "core/job/group/link_guard.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

// If one of these fails, the connection only waits for its next timeout.
bool set_socket_option(const UniqueFd& socket, int level, int name, int value) {
  return ::setsockopt(socket.get(), level, name, &value, sizeof value) == 0;
}

}  // namespace

void LinkGuard::open() {
  fence_.lift();
  council_.meet(Memo::Step::kOpen);
}

void let_send(pid_t pid, int fd) {
  set_socket_option(copy_descriptor(pid, fd), IPPROTO_TCP, TCP_REPAIR_QUEUE, TCP_NO_QUEUE);
}

// The kernel asks when a socket leaves repair mode, and then forgets SO_REUSEADDR.
void ask_peer(pid_t pid, int fd) {
  const UniqueFd socket = copy_descriptor(pid, fd);
  const int reuses_address = option_of(socket.get(), SO_REUSEADDR);
  if (set_socket_option(socket, IPPROTO_TCP, TCP_REPAIR, TCP_REPAIR_OFF))
    set_socket_option(socket, SOL_SOCKET, SO_REUSEADDR, reuses_address);
}

}  // namespace ckpt
