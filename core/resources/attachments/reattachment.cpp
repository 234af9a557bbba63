#include "core/resources/attachments/reattachment.h"

#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/os/epoll_watches.h"
#include "core/os/output_file.h"
#include "core/os/remote_descriptor.h"
#include "core/os/unix_socket.h"
#include "core/resources/attachments/feeder.h"
#include "core/resources/files/job_files.h"
#include "core/resources/remade_files/remade_files.h"

namespace ckpt {

namespace {

constexpr const char* kMissingLogRemedy =
    "Create its directory, or send the output elsewhere with --stdout and --stderr.";

// STDOUT_FILENO or STDERR_FILENO if that stream's redirection applies to the attachment, or else
// -1.
int stream_of(const Attachment& attachment, const std::vector<Attachment>& all, pid_t root) {
  const auto is_jobs_output = [&](const Attachment& other) {
    return other.pid == root && is_output(other.fd) && other.id == attachment.id;
  };
  // A child may have been given a file of its own to write to.
  const bool is_own =
      attachment.kind == Attachment::Kind::kLog && std::ranges::none_of(all, is_jobs_output);
  return is_output(attachment.fd) && !is_own ? attachment.fd : -1;
}

std::vector<Attachment> continued_logs(const Manifest& manifest, const Redirections& redirections) {
  std::vector<Attachment> logs;
  if (redirections.discards_logs) return logs;
  for (const Attachment& attachment : manifest.attachments) {
    const int stream = stream_of(attachment, manifest.attachments, manifest.processes[0].pid);
    const bool is_redirected = (stream == STDOUT_FILENO && redirections.standard_output) ||
                               (stream == STDERR_FILENO && redirections.standard_error) ||
                               (stream >= 0 && redirections.shares_output);
    if (attachment.kind == Attachment::Kind::kLog && !is_redirected) logs.push_back(attachment);
  }
  return logs;
}

UniqueFd open_log(const Attachment& log, std::uint32_t owner) {
  // The path had no symbolic link when it was saved. One there now would let the job's user point
  // root's descriptor at any file.
  const int flags = (log.flags & O_ACCMODE) | O_APPEND | O_NONBLOCK | O_NOCTTY;
  UniqueFd fd = try_open_without_links(log.id, flags);
  if (!fd && errno == ENOENT) {
    fd = try_open_without_links(log.id, flags | O_CREAT | O_EXCL);
    if (fd && ::fchown(fd.get(), owner, static_cast<gid_t>(-1)) != 0) fd.reset();
  }
  if (!fd || ::fcntl(fd.get(), F_SETFL, O_APPEND) != 0) {
    throw Error(Outcome::kRefused, os_error("open the job's log " + log.id, errno).what(),
                kMissingLogRemedy, ErrorId::kFileMissing);
  }
  return fd;
}

UniqueFd open_redirection(const std::optional<Path>& path) {
  return path ? open_output(*path, O_APPEND) : UniqueFd();
}

// CRIU cannot dump a file that was opened through another namespace's mounts, so for a job to be
// saved again, it gets this command's stream opened anew.
UniqueFd standard_stream(int fd, const Namespaces& namespaces) {
  const Path path = link_target(path_through(fd));
  UniqueFd stream;
  if (namespaces.has_own_mounts() && (path == "/dev/null" || S_ISREG(stat_of(fd).st_mode))) {
    const int flags = ::fcntl(fd, F_GETFL);
    namespaces.run([&] { stream = try_open_without_links(path, (flags & O_ACCMODE) | O_APPEND); });
    // The two no longer share a position, and must not write over each other.
    ::fcntl(fd, F_SETFL, flags | O_APPEND);
    if (!can_write(flags)) ::lseek(stream.get(), ::lseek(fd, 0, SEEK_CUR), SEEK_SET);
  }
  return stream ? std::move(stream) : UniqueFd(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

// Datagrams belong to no conversation, so whoever has that address now will do.
UniqueFd connect_again(const std::string& peer, int type, std::uint32_t user) {
  if (peer.empty()) return {};
  sockaddr_un address{.sun_family = AF_UNIX};
  const auto size = static_cast<socklen_t>(sizeof address.sun_family +
                                           peer.copy(address.sun_path, sizeof address.sun_path));
  UniqueFd fd(::socket(AF_UNIX, type, 0));
  // With the job's rights, since its user may control the path.
  const int before = ::setfsuid(user);
  const bool is_connected = ::connect(fd.get(), reinterpret_cast<sockaddr*>(&address), size) == 0;
  ::setfsuid(before);
  return is_connected ? std::move(fd) : UniqueFd();
}

// A master whose number is none of `numbers`, which the job's own terminals need.
UniqueFd open_terminal_besides(const std::vector<int>& numbers) {
  for (std::vector<UniqueFd> passed_over;;) {
    UniqueFd master = open_file("/dev/ptmx", O_RDWR | O_NOCTTY);
    int number = -1;
    ::ioctl(master.get(), TIOCGPTN, &number);
    if (std::ranges::count(numbers, number) == 0) return master;
    passed_over.push_back(std::move(master));
  }
}

// A pipe for the restored process's standard input, if `source` itself would not do: the process
// has bytes to read first, or waits with an epoll, which takes no plain file.
UniqueFd fed_input(const Attachment& input, pid_t pid, int source) {
  UniqueFd old = copy_descriptor(pid, input.fd);
  int unread = 0;
  // The job's own pipe still has those bytes.
  if (link_target(path_through(source)) != input.id) ::ioctl(old.get(), FIONREAD, &unread);
  if (unread == 0 && (can_be_watched(source) || watches_on(pid, input.fd).empty())) return {};
  UniqueFd pipe = start_feeder(unread > 0 ? std::vector{old.get(), source} : std::vector{source});
  ::fcntl(pipe.get(), F_SETFL, input.flags & O_NONBLOCK);
  return pipe;
}

}  // namespace

std::vector<Blocker> logs_without_directory(const Manifest& manifest,
                                            const Redirections& redirections) {
  std::vector<Blocker> blockers;
  for (const Attachment& log : continued_logs(manifest, redirections)) {
    if (is_in_shared_memory(log.id) || !manifest.saved_path_of(log.id).empty() ||
        ::access(Path(log.id).parent_path().c_str(), F_OK) == 0)
      continue;
    blockers.push_back({0, "the directory of the job's log " + log.id + " is missing",
                        kMissingLogRemedy, ErrorId::kFileMissing});
  }
  return blockers;
}

std::set<Path> create_output_files(const Manifest& manifest, const Redirections& redirections) {
  std::set<Path> in_shared_memory;
  for (const auto& path : {redirections.standard_output, redirections.standard_error}) {
    if (path && ::access(path->c_str(), F_OK) != 0) open_redirection(path);
    if (path && is_in_shared_memory(path->native())) in_shared_memory.insert(*path);
  }
  for (const Attachment& log : continued_logs(manifest, redirections)) {
    if (!is_in_shared_memory(log.id)) continue;
    open_or_make_directory(Path(log.id).parent_path(), manifest.processes[0].uid);
    open_log(log, manifest.processes[0].uid);
    in_shared_memory.insert(log.id);
  }
  return in_shared_memory;
}

Reattachment::Reattachment(const Manifest& manifest, const Redirections& redirections,
                           const Namespaces& namespaces)
    : root_(manifest.processes[0].pid),
      attachments_(manifest.attachments),
      share_input_(redirections.share_input),
      is_container_(manifest.is_container()) {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (!redirections.detached) standard_streams_.push_back(standard_stream(fd, namespaces));
  }
  namespaces.run([&] { open_files(manifest, redirections); });
}

void Reattachment::open_files(const Manifest& manifest, const Redirections& redirections) {
  output_ = open_redirection(redirections.standard_output);
  error_ = open_redirection(redirections.standard_error);
  if (redirections.shares_output) {
    output_ = UniqueFd(::fcntl(standard_streams_.at(STDOUT_FILENO).get(), F_DUPFD_CLOEXEC, 0));
    error_ = UniqueFd(::fcntl(standard_streams_.at(STDERR_FILENO).get(), F_DUPFD_CLOEXEC, 0));
  }
  null_ = open_file("/dev/null", O_RDWR);

  // A redirection also applies to a stream that CRIU restores, such as /dev/null.
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) {
    const auto is_it = [&](const Attachment& other) {
      return other.pid == root_ && other.fd == fd;
    };
    if ((fd == STDOUT_FILENO ? output_ : error_) && std::ranges::none_of(attachments_, is_it)) {
      attachments_.push_back({Attachment::Kind::kPipe, root_, fd, O_WRONLY, ""});
    }
  }
  const std::vector<Attachment> logs = continued_logs(manifest, redirections);
  std::set<std::string> seen;
  for (const Attachment& attachment : attachments_) {
    if (attachment.kind == Attachment::Kind::kPipe || !seen.insert(attachment.id).second) continue;
    const int fd = opened_.emplace_back(stand_in_for(attachment, logs, manifest)).get();
    if (attachment.kind == Attachment::Kind::kSocket && attachment.socket_type == SOCK_DGRAM) {
      // As a socket, CRIU would wait for ever for its peer.
      stand_ins_.by_descriptor.push_back({attachment.pid, attachment.fd, fd});
    } else {
      // CRIU names a file by its path without the leading slash.
      stand_ins_.by_name[attachment.id.substr(attachment.id.starts_with('/') ? 1 : 0)] = fd;
    }
  }
  stand_in_for_remade_files(manifest, stand_ins_, opened_);
}

UniqueFd Reattachment::stand_in_for(const Attachment& attachment,
                                    const std::vector<Attachment>& logs, const Manifest& manifest) {
  if (attachment.kind == Attachment::Kind::kLog) {
    const bool needed = std::ranges::count(logs, attachment.id, &Attachment::id) > 0;
    return needed ? open_log(attachment, manifest.processes[0].uid)
                  : open_file("/dev/null", O_WRONLY);
  }
  if (attachment.kind == Attachment::Kind::kSocket) {
    const int type = attachment.socket_type | SOCK_CLOEXEC |
                     ((attachment.flags & O_NONBLOCK) != 0 ? SOCK_NONBLOCK : 0);
    if (UniqueFd fd = connect_again(attachment.peer, type, manifest.processes[0].uid)) return fd;
    // One whose other end has hung up.
    auto [near, far] = make_socket_pair(type);
    const std::string& unread = attachment.unread;
    if (unread.empty()) return std::move(near);
    const int room = static_cast<int>(unread.size());
    ::setsockopt(far.get(), SOL_SOCKET, SO_SNDBUFFORCE, &room, sizeof room);
    if (::send(far.get(), unread.data(), unread.size(), MSG_DONTWAIT) != room)
      throw os_error("give the job its unread input", ENOBUFS);
    return std::move(near);
  }
  // CRIU accepts only a terminal in a terminal's place.
  UniqueFd master = open_terminal_besides(manifest.terminals);
  std::array<char, 64> name{};
  if (::unlockpt(master.get()) != 0 || ::ptsname_r(master.get(), name.data(), name.size()) != 0) {
    throw os_error("open a pseudo-terminal", errno);
  }
  opened_.push_back(std::move(master));
  return open_file(name.data(), O_RDWR);
}

const UniqueFd& Reattachment::redirection_of(const Attachment& attachment) const {
  static const UniqueFd kNone;
  const int stream = stream_of(attachment, attachments_, root_);
  return stream == STDOUT_FILENO ? output_ : stream == STDERR_FILENO ? error_ : kNone;
}

// As target_of, for one that now leads nowhere. CRIU's pipe or socket has the unread bytes, and
// then its end, of which an epoll can tell.
int Reattachment::end_of(const Attachment& attachment) const {
  const bool is_input = attachment.kind == Attachment::Kind::kSocket
                            ? attachment.fd == STDIN_FILENO && attachment.socket_type != SOCK_DGRAM
                            : attachment.id.starts_with("pipe:") && !can_write(attachment.flags);
  return is_input ? -1 : null_.get();
}

// Our descriptor that is to take the attachment's place, or -1 if CRIU's choice stands.
int Reattachment::target_of(const Attachment& attachment) const {
  if (const UniqueFd& redirection = redirection_of(attachment)) return redirection.get();
  if (attachment.kind == Attachment::Kind::kLog) return -1;
  if (standard_streams_.empty() && attachment.fd <= STDERR_FILENO) return end_of(attachment);
  if (attachment.fd == STDIN_FILENO && !share_input_) return end_of(attachment);
  if (attachment.fd <= STDERR_FILENO) return standard_streams_[attachment.fd].get();
  // A further descriptor is usually a copy of a standard stream, and then follows it.
  for (const Attachment& other : attachments_) {
    const bool is_alike =
        can_write(attachment.flags) ? is_output(other.fd) : other.fd == STDIN_FILENO;
    if (other.id == attachment.id && is_alike) {
      return target_of(other);
    }
  }
  return attachment.kind == Attachment::Kind::kSocket ? -1 : end_of(attachment);
}

void Reattachment::finish(const PidMap& pids) const {
  std::map<std::string, UniqueFd> fed;
  for (const Attachment& attachment : attachments_) {
    int target = target_of(attachment);
    if (target < 0) continue;
    // A container's runtime would take the feeder for a process that was left behind.
    if ((attachment.fd == STDIN_FILENO || !can_write(attachment.flags)) && !is_container_) {
      UniqueFd& pipe = fed[attachment.id];
      if (!pipe) pipe = fed_input(attachment, pids.at(attachment.pid), target);
      if (pipe) target = pipe.get();
    }
    if (!standard_streams_.empty() && target == standard_streams_[STDOUT_FILENO].get() &&
        !share_input_ && std::filesystem::is_fifo("/proc/self/fd/1")) {
      log::note("the job's output goes to this command's, which stays open; --stdout changes that");
    }
    replace_descriptor(pids.at(attachment.pid), attachment.fd, target,
                       (attachment.flags & O_CLOEXEC) != 0);
  }
}

}  // namespace ckpt
