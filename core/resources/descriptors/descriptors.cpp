// Descriptors of any kind that CRIU does not know. Those that it knows are listed here.

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace descriptors {

constexpr std::string_view kAnonymous = "anon_inode:";
// io_uring is refused with a remedy of its own.
constexpr std::array<std::string_view, 9> kKnownAnonymous = {
    "[eventfd]", "[eventpoll]", "[signalfd]", "[timerfd]", "[fanotify]",
    "[pidfd]",   "inotify",     "bpf-map",    "[io_uring]"};

bool is_known_device(const OpenFile& file) {
  const dev_t tun = makedev(10, 200);
  const dev_t autofs = makedev(10, 235);
  const dev_t device = file.status.st_rdev;
  // The GPU's and the network card's are others' concern.
  return is_memory_device(file.status) || device == tun || device == autofs ||
         is_terminal(file.target) || file.target.ends_with("/ptmx") ||
         file.target.find("/nvidia") != std::string::npos || is_rdma_device(file);
}

bool is_known(const JobSocket& socket) {
  if (socket.domain != AF_INET && socket.domain != AF_INET6)
    return socket.domain == AF_UNIX || socket.domain == AF_NETLINK || socket.domain == AF_PACKET;
  constexpr std::array<int, 5> kProtocols = {IPPROTO_TCP, IPPROTO_UDP, IPPROTO_UDPLITE,
                                             IPPROTO_ICMP, IPPROTO_ICMPV6};
  return socket.near.type == SOCK_RAW || std::ranges::count(kProtocols, socket.protocol) > 0;
}

void check_descriptor(const SaveCheck& check, const OpenFile& file) {
  const auto refuse = [&](const std::string& what) {
    check.blockers.add(undumpable(file, what, "Close it in the job."));
  };
  const mode_t mode = file.status.st_mode;
  if (file.target.starts_with(kAnonymous)) {
    const std::string kind = file.target.substr(kAnonymous.size());
    if (std::ranges::count(kKnownAnonymous, kind) == 0) refuse("a " + kind + " descriptor");
    // An ended process has -1 there, which is no number.
    const auto watched = static_cast<pid_t>(kind == "[pidfd]" ? file.number("Pid") : 0);
    if (watched != 0 && std::ranges::count(check.resources.tree, watched) == 0 &&
        process_status(watched))
      refuse(fmt::format("a pidfd of process {} outside the job", watched));
  } else if (S_ISBLK(mode) || (S_ISCHR(mode) && !is_known_device(file))) {
    refuse("the device " + file.target);
  } else if (file.target == "/secretmem (deleted)") {
    refuse("secret memory");
  }
}

void check_job(const SaveCheck& check) {
  for (const JobSocket& socket : check.resources.sockets.all) {
    if (is_known(socket)) continue;
    if (socket.protocol == IPPROTO_MPTCP) {
      check.blockers.add(
          undumpable({.fd = socket.fd, .pid = socket.pid}, "a multipath TCP socket",
                     "Start the job with `ckpt run -- COMMAND`, so that it uses plain TCP."));
      continue;
    }
    check.blockers.add(undumpable(
        {.fd = socket.fd, .pid = socket.pid},
        fmt::format("a socket of family {} and protocol {}", socket.domain, socket.protocol),
        "Close it in the job."));
  }
}

}  // namespace descriptors

const Kind kDescriptors = {.check_descriptor = descriptors::check_descriptor,
                           .check_job = descriptors::check_job};

}  // namespace ckpt::kinds
