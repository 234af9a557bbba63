#include "core/process/reattachment.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/os/remote_call.h"
#include "core/os/unix_socket.h"
#include "core/process/job_files.h"

namespace ckpt {

namespace {

using Kind = Attachment::Kind;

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
      attachment.kind == Kind::kLog && std::none_of(all.begin(), all.end(), is_jobs_output);
  return is_output(attachment.fd) && !is_own ? attachment.fd : -1;
}

std::vector<Attachment> continued_logs(const Manifest& manifest, const Redirections& redirections) {
  std::vector<Attachment> logs;
  for (const Attachment& attachment : manifest.attachments) {
    const int stream = stream_of(attachment, manifest.attachments, manifest.processes[0].pid);
    const bool is_redirected = (stream == STDOUT_FILENO && redirections.standard_output) ||
                               (stream == STDERR_FILENO && redirections.standard_error);
    if (attachment.kind == Kind::kLog && !is_redirected) logs.push_back(attachment);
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
                kMissingLogRemedy);
  }
  return fd;
}

UniqueFd open_redirection(const std::optional<Path>& path) {
  if (!path) return {};
  UniqueFd fd(::open(path->c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOCTTY, 0666));
  if (!fd) throw os_error("open " + path->string(), errno).as(Outcome::kRefused);
  return fd;
}

// CRIU cannot dump a file that was opened through another namespace's mounts, so for a job to be
// saved again, it gets this command's stream opened anew.
UniqueFd standard_stream(int fd, const Namespaces& namespaces) {
  const Path link = fmt::format("/proc/self/fd/{}", fd);
  std::error_code unknown;
  const Path path = std::filesystem::read_symlink(link, unknown);
  UniqueFd stream;
  if (namespaces.has_own_mounts() &&
      (path == "/dev/null" || std::filesystem::is_regular_file(link, unknown))) {
    const int flags = ::fcntl(fd, F_GETFL);
    namespaces.run([&] { stream = try_open_without_links(path, (flags & O_ACCMODE) | O_APPEND); });
    // The two no longer share a position, and must not write over each other.
    ::fcntl(fd, F_SETFL, flags | O_APPEND);
    if (!can_write(flags)) ::lseek(stream.get(), ::lseek(fd, 0, SEEK_CUR), SEEK_SET);
  }
  return stream ? std::move(stream) : UniqueFd(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

// Makes the process's descriptor `theirs` a copy of `ours`, by way of a socket pair in it.
void replace_descriptor(pid_t pid, RemoteCaller& caller, int theirs, int ours, bool close_on_exec) {
  const char* purpose = "connect the job's output";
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
  caller.system_call(purpose, SYS_dup3,
                     {number(received), number(theirs), close_on_exec ? O_CLOEXEC : 0U});
  for (const int fd : {received, pair[0], pair[1]}) {
    caller.system_call(purpose, SYS_close, {number(fd)});
  }
}

}  // namespace

std::vector<Blocker> logs_without_directory(const Manifest& manifest,
                                            const Redirections& redirections) {
  std::vector<Blocker> blockers;
  for (const Attachment& log : continued_logs(manifest, redirections)) {
    if (is_in_shared_memory(log.id) || ::access(Path(log.id).parent_path().c_str(), F_OK) == 0)
      continue;
    blockers.push_back(
        {0, "the directory of the job's log " + log.id + " is missing", kMissingLogRemedy});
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
      share_input_(redirections.share_input) {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (!redirections.detached) standard_streams_.push_back(standard_stream(fd, namespaces));
  }
  namespaces.run([&] { open_files(manifest, redirections); });
}

void Reattachment::open_files(const Manifest& manifest, const Redirections& redirections) {
  output_ = open_redirection(redirections.standard_output);
  error_ = open_redirection(redirections.standard_error);
  null_ = open_file("/dev/null", O_RDWR);

  // A redirection also applies to a stream that CRIU restores, such as /dev/null.
  for (const int fd : {STDOUT_FILENO, STDERR_FILENO}) {
    const auto is_it = [&](const Attachment& other) {
      return other.pid == root_ && other.fd == fd;
    };
    if ((fd == STDOUT_FILENO ? output_ : error_) &&
        std::none_of(attachments_.begin(), attachments_.end(), is_it)) {
      attachments_.push_back({Kind::kPipe, root_, fd, O_WRONLY, ""});
    }
  }
  const std::vector<Attachment> logs = continued_logs(manifest, redirections);
  for (const Attachment& attachment : attachments_) {
    if (attachment.kind == Kind::kPipe || inherited_.contains(attachment.id)) continue;
    inherited_[attachment.id] = stand_in_for(attachment, logs, manifest.processes[0].uid);
  }
}

UniqueFd Reattachment::stand_in_for(const Attachment& attachment,
                                    const std::vector<Attachment>& logs, std::uint32_t owner) {
  if (attachment.kind == Kind::kLog) {
    const bool needed = std::any_of(logs.begin(), logs.end(),
                                    [&](const Attachment& log) { return log.id == attachment.id; });
    return needed ? open_log(attachment, owner) : open_file("/dev/null", O_WRONLY);
  }
  if (attachment.kind == Kind::kSocket) {
    // One whose other end has hung up.
    std::array<int, 2> ends{};
    const int type =
        SOCK_STREAM | SOCK_CLOEXEC | ((attachment.flags & O_NONBLOCK) != 0 ? SOCK_NONBLOCK : 0);
    if (::socketpair(AF_UNIX, type, 0, ends.data()) != 0) throw os_error("create a socket", errno);
    ::close(ends[1]);
    return UniqueFd(ends[0]);
  }
  // CRIU accepts only a terminal in a terminal's place.
  const int master = terminal_masters_.emplace_back(open_file("/dev/ptmx", O_RDWR)).get();
  std::array<char, 64> name{};
  if (::unlockpt(master) != 0 || ::ptsname_r(master, name.data(), name.size()) != 0) {
    throw os_error("open a pseudo-terminal", errno);
  }
  return open_file(name.data(), O_RDWR);
}

std::map<std::string, int> Reattachment::inherited() const {
  std::map<std::string, int> names;
  // CRIU names a file by its path without the leading slash.
  for (const auto& [id, fd] : inherited_) names[id.substr(id.starts_with('/') ? 1 : 0)] = fd.get();
  return names;
}

const UniqueFd& Reattachment::redirection_of(const Attachment& attachment) const {
  static const UniqueFd kNone;
  const int stream = stream_of(attachment, attachments_, root_);
  return stream == STDOUT_FILENO ? output_ : stream == STDERR_FILENO ? error_ : kNone;
}

// Our descriptor that is to take the attachment's place, or -1 if CRIU's choice stands.
int Reattachment::target_of(const Attachment& attachment) const {
  if (const UniqueFd& redirection = redirection_of(attachment)) return redirection.get();
  if (attachment.kind == Kind::kLog) return -1;
  if (standard_streams_.empty() && attachment.fd <= STDERR_FILENO) return null_.get();
  if (attachment.fd == STDIN_FILENO && !share_input_) return null_.get();
  if (attachment.fd <= STDERR_FILENO) return standard_streams_[attachment.fd].get();
  // A further descriptor is usually a copy of a standard stream, and then follows it.
  for (const Attachment& other : attachments_) {
    if (other.id == attachment.id && is_output(other.fd) && can_write(attachment.flags)) {
      return target_of(other);
    }
  }
  return attachment.kind == Kind::kSocket ? -1 : null_.get();
}

void Reattachment::finish(const PidMap& pids) const {
  for (const Attachment& attachment : attachments_) {
    const int target = target_of(attachment);
    if (target < 0) continue;
    if (!standard_streams_.empty() && target == standard_streams_[STDOUT_FILENO].get() &&
        !share_input_ && std::filesystem::is_fifo("/proc/self/fd/1")) {
      log::note("the job's output goes to this command's, which stays open; --stdout changes that");
    }
    const pid_t pid = pids.at(attachment.pid);
    Tracee thread(pid);
    RemoteCaller caller(pid, thread);
    replace_descriptor(pid, caller, attachment.fd, target, (attachment.flags & O_CLOEXEC) != 0);
  }
}

}  // namespace ckpt
