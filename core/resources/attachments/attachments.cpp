#include "core/resources/attachments/attachments.h"

#include <fmt/core.h>
#include <linux/major.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>

#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

bool has_other_end(pid_t pid, int pipe) {
  const UniqueFd copy = copy_descriptor(pid, pipe);
  pollfd state{copy.get(), 0, 0};
  return ::poll(&state, 1, 0) == 0;
}

std::string terminal_behind(pid_t pid, int fd) {
  unsigned device = 0;
  ::ioctl(copy_descriptor(pid, fd).get(), TIOCGDEV, &device);
  return major(device) == UNIX98_PTY_SLAVE_MAJOR ? fmt::format("/dev/pts/{}", minor(device)) : "";
}

std::string peer_of(pid_t pid, int socket) {
  sockaddr_un address{};
  socklen_t size = sizeof address;
  if (::getpeername(copy_descriptor(pid, socket).get(), reinterpret_cast<sockaddr*>(&address),
                    &size) != 0)
    return "";
  return name_in(address, size);
}

std::string unread_in(pid_t pid, int socket) {
  const UniqueFd copy = copy_descriptor(pid, socket);
  int count = 0;
  // A peek would move the job's offset.
  if (::ioctl(copy.get(), FIONREAD, &count) != 0 || option_of(copy.get(), SO_PEEK_OFF, -1) >= 0)
    return "";
  std::string bytes(count, '\0');
  bytes.resize(
      std::max(::recv(copy.get(), bytes.data(), bytes.size(), MSG_PEEK | MSG_DONTWAIT), 0L));
  return bytes;
}

// What the job's processes have open between them.
class AttachmentFinder {
 public:
  AttachmentFinder(const DescriptorTables& tables, const JobSockets& sockets, bool is_container)
      : outer_sockets_(sockets.outer), is_any_in_flight_(has_descriptors_in_flight(tables)) {
    for (const DescriptorTable& table : tables) files_[table.pid] = table.files;
    for (const OpenFile& file : all_files(tables)) {
      count(file);
      if (is_container && file.pid == tables[0].pid && file.fd <= STDERR_FILENO)
        of_runtime_.insert(file.target);
    }
  }

  std::vector<Attachment> attachments() const {
    std::vector<Attachment> found;
    for (const auto& [pid, files] : files_) {
      for (const OpenFile& file : files) {
        if (auto attachment = classify(pid, file)) found.push_back(std::move(*attachment));
      }
    }
    return found;
  }

 private:
  void count(const OpenFile& file) {
    if (file.fd == STDIN_FILENO) inputs_.insert(file.target);
    if (can_write(file.flags)) written_.insert(file.target);
    if ((file.flags & O_ACCMODE) != O_WRONLY) read_.insert(file.target);
    const bool appends = (file.flags & O_ACCMODE) == O_WRONLY && (file.flags & O_APPEND) != 0;
    if (appends || (is_output(file.fd) && can_write(file.flags))) {
      logs_.insert(file.target);
    } else if ((file.flags & O_ACCMODE) != O_WRONLY) {
      not_logs_.insert(file.target);
    }
    if (file.target.ends_with("/ptmx"))
      own_terminals_.insert(fmt::format("/dev/pts/{}", file.number("tty-index")));
  }

  // If not, the other end of the pipe is on its way between two of the job's processes.
  bool is_held_outside(const std::string& pipe) const {
    // CRIU keeps a copy of each descriptor that it has found in flight.
    const std::vector<pid_t> ours = process_tree(::getpid());
    return std::ranges::any_of(all_processes(), [&](pid_t pid) {
      return !files_.contains(pid) && std::ranges::count(ours, pid) == 0 &&
             std::ranges::count(open_files_of(pid), pipe, &OpenFile::target) > 0;
    });
  }

  std::optional<Attachment> classify(pid_t pid, const OpenFile& file) const {
    const std::string& target = file.target;
    const auto as = [&](Attachment::Kind kind, const std::string& id) {
      return Attachment{kind, inner_id(pid), file.fd, file.flags, id};
    };
    if (target.starts_with("pipe:") && !(read_.contains(target) && written_.contains(target))) {
      // CRIU restores a pipe that ends within the job, with what is still unread in it.
      if (of_runtime_.contains(target) ||
          (has_other_end(pid, file.fd) && (!is_any_in_flight_ || is_held_outside(target))))
        return as(Attachment::Kind::kPipe, target);
    }
    if (const auto socket = outer_sockets_.find(target); socket != outer_sockets_.end())
      return Attachment{
          Attachment::Kind::kSocket,
          inner_id(pid),
          file.fd,
          file.flags,
          target,
          socket->second,
          socket->second == SOCK_DGRAM ? peer_of(pid, file.fd) : "",
          socket->second == SOCK_STREAM && inputs_.contains(target) ? unread_in(pid, file.fd) : ""};

    const struct stat& status = file.status;
    if (S_ISCHR(status.st_mode) && is_terminal(target) && !target.ends_with("/ptmx") &&
        !own_terminals_.contains(target == "/dev/tty" ? terminal_behind(pid, file.fd) : target)) {
      return as(Attachment::Kind::kTerminal,
                fmt::format("tty[{:x}:{:x}]", status.st_rdev, status.st_dev));
    }
    if (S_ISREG(status.st_mode) && status.st_nlink > 0 && logs_.contains(target) &&
        !not_logs_.contains(target)) {
      return as(Attachment::Kind::kLog, target);
    }
    return std::nullopt;
  }

  std::map<pid_t, std::span<const OpenFile>> files_;
  std::set<std::string> read_, written_, inputs_, of_runtime_, logs_, not_logs_, own_terminals_;
  const std::map<std::string, int>& outer_sockets_;
  const bool is_any_in_flight_;
};

}  // namespace

std::vector<Attachment> find_attachments(const DescriptorTables& tables, const JobSockets& sockets,
                                         bool is_container) {
  return AttachmentFinder(tables, sockets, is_container).attachments();
}

}  // namespace ckpt
