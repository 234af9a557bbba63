#include "core/os/remote_descriptor.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/os/epoll_watches.h"
#include "core/os/unix_socket.h"

namespace ckpt {

// By way of a socket pair in the process.
void replace_descriptor(pid_t pid, int theirs, int ours, bool close_on_exec) {
  Tracee thread(pid);
  RemoteCaller caller(pid, thread);
  const char* purpose = "replace a descriptor";
  using Pair = std::array<int, 2>;
  const std::uint64_t pair_address = caller.push(bytes_of(Pair{}));
  caller.system_call(purpose, SYS_socketpair, {AF_UNIX, SOCK_STREAM, 0, pair_address});
  const auto pair = read_remote<Pair>(pid, pair_address);
  send_descriptor(copy_descriptor(pid, pair[0]).get(), ours);

  using Control = std::array<std::byte, CMSG_SPACE(sizeof(int))>;
  const std::uint64_t control = caller.push(bytes_of(Control{}));
  const std::uint64_t vector = caller.push(bytes_of(std::array<std::uint64_t, 2>{pair_address, 1}));
  // A struct msghdr: name, its length, vector, its length, control, its length, flags.
  const std::array<std::uint64_t, 7> header = {0, 0, vector, 1, control, sizeof(Control), 0};
  const auto number = [](int fd) { return static_cast<std::uint64_t>(fd); };
  caller.system_call(purpose, SYS_recvmsg, {number(pair[1]), caller.push(bytes_of(header)), 0});
  const auto received = read_remote<int>(pid, control + CMSG_LEN(0));
  // An epoll that is shared with another process may have been changed there already.
  std::vector<EpollWatch> watches = watches_on(pid, theirs);
  std::erase_if(watches, [&](const EpollWatch& watch) {
    return thrown_by([&] { watch.apply(caller, EPOLL_CTL_DEL); }) != nullptr;
  });
  caller.system_call(purpose, SYS_dup3,
                     {number(received), number(theirs), close_on_exec ? O_CLOEXEC : 0U});
  for (const EpollWatch& watch : watches) {
    if (can_be_watched(ours)) {
      watch.apply(caller, EPOLL_CTL_ADD);
    } else {
      log::note(fmt::format(
          "process {} had fd {} in an epoll, which cannot watch the file that is there now", pid,
          theirs));
    }
  }
  for (const int fd : {received, pair[0], pair[1]}) {
    caller.system_call(purpose, SYS_close, {number(fd)});
  }
}

}  // namespace ckpt
