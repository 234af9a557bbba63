// Who sent the datagrams that wait in a Unix socket. CRIU sends them all again from one socket.

#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

#include "core/base/scope_exit.h"
#include "core/os/socket_address.h"
#include "core/os/unix_socket.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace datagram_senders {

// A datagram is no bigger than the kernel's largest allocation, and a little more.
constexpr std::size_t kDatagramBytesMax = 5 * kMiB;

void set_option(int socket, int name, int value) {
  ::setsockopt(socket, SOL_SOCKET, name, &value, sizeof value);
}

std::pair<SocketAddress, socklen_t> address_of(const std::string& name) {
  SocketAddress address{.local = {AF_UNIX}};
  const std::size_t length = name.copy(address.local.sun_path, sizeof address.local.sun_path);
  return {address, static_cast<socklen_t>(sizeof(sa_family_t) + length)};
}

// Nobody else may be reading the socket.
std::vector<std::string> senders_in(int socket) {
  const int offset = option_of(socket, SO_PEEK_OFF, -1);
  const ScopeExit put_back([&] { set_option(socket, SO_PEEK_OFF, offset); });
  set_option(socket, SO_PEEK_OFF, 0);
  std::vector<std::string> senders;
  for (std::vector<std::byte> part(64 * kKiB);;) {
    SocketAddress from{.local = {}};
    socklen_t size = sizeof from;
    const ssize_t left = ::recvfrom(socket, part.data(), part.size(),
                                    MSG_PEEK | MSG_TRUNC | MSG_DONTWAIT, &from.any, &size);
    if (left < 0) return senders;
    if (left <= std::ssize(part)) senders.push_back(name_in(from.local, size));
  }
}

// CRIU fails at anything but descriptors that comes with a message.
void check_queues(const SaveCheck& check) {
  constexpr int kPassPidfd = 76;
  for (const JobSocket& socket : check.resources.sockets.all) {
    if (socket.domain != AF_UNIX || !socket.has_input || socket.is_listening) continue;
    const UniqueFd copy = copy_descriptor(socket.pid, socket.fd);
    const auto is_on = [&](int name) { return option_of(copy.get(), name) != 0; };
    const bool is_stamped =
        socket.near.type != SOCK_STREAM && (is_on(SO_TIMESTAMP) || is_on(SO_TIMESTAMPNS));
    int unread = 0;
    if (::ioctl(copy.get(), FIONREAD, &unread) != 0 || unread == 0 ||
        !(is_on(SO_PASSCRED) || is_on(kPassPidfd) || is_stamped))
      continue;
    check.blockers.add(undumpable_now(
        {.fd = socket.fd, .pid = socket.pid},
        "a socket whose unread messages come with credentials or times", "read them"));
  }
}

class Senders final : public Capture {
 public:
  explicit Senders(const CaptureScope& /*scope*/) {}

  void capture(const JobResources& job, ChunkStore& /*store*/, ChunkStore& /*spool*/,
               Manifest& manifest) override {
    for (const JobSocket& socket : job.sockets.all) {
      if (socket.domain != AF_UNIX || socket.near.type != SOCK_DGRAM || !socket.has_input ||
          job.sockets.outer.contains(socket.target))
        continue;
      manifest.datagram_senders.push_back(
          {inner_id(socket.pid), socket.fd,
           senders_in(copy_descriptor(socket.pid, socket.fd).get())});
    }
  }
};

// For a sender that is not the job's. Its file is on a tmpfs that nobody sees. Empty on failure.
UniqueFd socket_named(const std::string& name, pid_t in_network_of, bool may_leave_network) {
  UniqueFd socket;
  Namespaces::create({.network = proc_path(in_network_of, "ns/net")}).run([&] {
    if (name.starts_with('\0') && may_leave_network && ::unshare(CLONE_NEWNET) != 0) return;
    if (!name.empty() && name[0] != '\0') {
      constexpr int kCreate = 6;  // FSCONFIG_CMD_CREATE
      const UniqueFd tmpfs(static_cast<int>(::syscall(SYS_fsopen, "tmpfs", 1)));
      ::syscall(SYS_fsconfig, tmpfs.get(), kCreate, nullptr, nullptr, 0);
      const UniqueFd root(static_cast<int>(::syscall(SYS_fsmount, tmpfs.get(), 1, 0)));
      if (::fchdir(root.get()) != 0 || ::chroot(".") != 0) return;
      std::error_code bind_tells;
      std::filesystem::create_directories(Path(name).parent_path(), bind_tells);
    }
    socket = UniqueFd(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    set_option(socket.get(), SO_SNDBUFFORCE, INT32_MAX / 2);
    const auto [address, size] = address_of(name);
    if (!name.empty() && ::bind(socket.get(), &address.any, size) != 0) socket.reset();
  });
  return socket;
}

// Takes the first datagram, and has `sender` put it last.
void send_again(int receiver, int sender, const std::string& to, MutableBytes buffer) {
  iovec data{buffer.data(), buffer.size()};
  alignas(cmsghdr) std::array<std::byte, CMSG_SPACE(253 * sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  const ssize_t count = ::recvmsg(receiver, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  std::vector<UniqueFd> passed;
  for (std::size_t at = CMSG_LEN(0);
       count >= 0 && CMSG_FIRSTHDR(&message) != nullptr && at < CMSG_FIRSTHDR(&message)->cmsg_len;
       at += sizeof(int))
    passed.emplace_back(load<int>(Bytes(control).subspan(at)));
  auto [address, size] = address_of(to);
  message.msg_name = to.empty() ? nullptr : &address;
  message.msg_namelen = to.empty() ? 0 : size;
  data.iov_len = static_cast<std::size_t>(count);
  if (count < 0 || ::sendmsg(sender, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
    throw Error(Outcome::kUndone, os_error("give the job its unread datagrams", errno).what(),
                "Raise net.unix.max_dgram_qlen to what the job had.", ErrorId::kSystemError);
  }
}

// False if the receiver, of process `pid`, stays as CRIU has made it.
bool give_senders(int receiver, pid_t pid, std::span<const std::string> names,
                  const JobSockets& own) {
  pollfd state{receiver, POLLRDHUP, 0};
  if (::poll(&state, 1, 0) != 0) return false;
  const UniqueFd file = file_of_socket(receiver);
  const std::string to =
      file ? path_through(file.get()).string() : examine_socket({}, receiver).name;
  std::map<std::string, UniqueFd> senders;
  for (const std::string& name : names) {
    UniqueFd& sender = senders[name];
    if (sender) continue;
    const auto one = std::ranges::find_if(own.all, [&](const JobSocket& socket) {
      return !name.empty() && socket.name == name && socket.near.type == SOCK_DGRAM;
    });
    SocketAddress peer{};
    socklen_t size = sizeof peer;
    // One that is connected takes nothing from others.
    if (one == own.all.end() && ::getpeername(receiver, &peer.any, &size) == 0) return false;
    sender = one != own.all.end() ? copy_descriptor(one->pid, one->fd)
                                  : socket_named(name, pid, bool(file));
    if (!sender) return false;
  }
  std::vector<std::byte> buffer(kDatagramBytesMax);
  for (const std::string& name : names) send_again(receiver, senders[name].get(), to, buffer);
  return true;
}

class SentAgain final : public Rebuild {
 public:
  explicit SentAgain(const RestoreScope& scope) : scope_(scope) {}

  void place_within(const Namespaces& /*namespaces*/, StandIns& stand_ins) override {
    for (const StandIns::ForDescriptor& one : stand_ins.by_descriptor)
      not_restored_.emplace(one.pid, one.fd);
  }

  void finish(const BuiltJob& job) override {
    std::optional<JobSockets> own;
    for (const auto& [inner, fd, saved] : scope_.manifest.datagram_senders) {
      if (not_restored_.contains({inner, fd})) continue;
      const pid_t pid = job.pids.at(inner);
      const UniqueFd receiver = copy_descriptor(pid, fd);
      std::vector<std::string> found = senders_in(receiver.get());
      // CRIU stops at an empty datagram, and more may have come after it had looked.
      if (found.size() < saved.size()) warn("has lost some of its unread datagrams", pid, fd);
      // Any beyond those have come since the restore.
      std::vector<std::string> wanted = found;
      std::copy_n(saved.begin(), std::min(saved.size(), found.size()), wanted.begin());
      if (found == wanted) continue;
      if (!own)
        own = find_sockets(read_descriptor_tables(transformed(job.processes, &ProcessId::pid)));
      if (!give_senders(receiver.get(), pid, wanted, *own))
        warn("cannot tell who sent its unread datagrams", pid, fd);
    }
  }

 private:
  void warn(const char* what, pid_t pid, int fd) {
    Blockers({}, {.warnings = &scope_.warnings})
        .add({pid, fmt::format("process {} {} (fd {})", pid, what, fd),
              "Their senders must ask again.", ErrorId::kUnreadDatagrams, Blocker::Weight::kWarns});
  }

  const RestoreScope& scope_;
  std::set<std::pair<pid_t, int>> not_restored_;
};

}  // namespace datagram_senders

const Kind kDatagramSenders = {.check_queues = datagram_senders::check_queues,
                               .capture = make<datagram_senders::Senders>,
                               .rebuild = make<datagram_senders::SentAgain>};

}  // namespace ckpt::kinds
