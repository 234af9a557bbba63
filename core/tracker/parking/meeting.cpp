#include "core/tracker/parking/meeting.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <vector>

namespace ckpt::parking {
namespace {

template <std::size_t Size, typename... Values>
void print_to(std::array<char, Size>& text, const char* format, Values... values) {
  static_cast<void>(std::snprintf(text.data(), Size, format, values...));
}

const char* given_or(const char* value, const char* otherwise) {
  return value != nullptr && *value != '\0' ? value : otherwise;
}

int close_keeping_errno(int fd) {
  const int error_number = errno;
  ::close(fd);
  errno = error_number;
  return -1;
}

// By way of a descriptor, since a socket's address has room for only a short path.
int connect_to_file(const char* path) {
  const int file = ::open(path, O_PATH | O_CLOEXEC);
  if (file < 0) return -1;
  sockaddr_un address{.sun_family = AF_UNIX};
  static_cast<void>(
      std::snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", file));
  int socket = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  if (socket >= 0 && ::connect(socket, reinterpret_cast<sockaddr*>(&address), sizeof address) != 0)
    socket = close_keeping_errno(socket);
  close_keeping_errno(file);
  return socket;
}

// It shares the job's memory, as a child of vfork does.
int spawn_arbiter(void* argument) {
  const Meeting& meeting = *static_cast<const Meeting*>(argument);
  std::array<char, PATH_MAX + 32> directory{};
  std::array<char, PATH_MAX + 32> host_socket{};
  print_to(directory, "%s=%s", variable::kArbiterOf, meeting.directory.data());
  print_to(host_socket, "%s=%s", variable::kHostSocket, meeting.host_socket.data());
  const std::array<char*, 3> variables = {directory.data(), host_socket.data()};
  const std::array<char*, 2> words = {const_cast<char*>(meeting.program.data())};
  pid_t arbiter = 0;
  posix_spawnattr_t alone{};
  ::posix_spawnattr_init(&alone);
  ::posix_spawnattr_setflags(&alone, POSIX_SPAWN_SETSID);
  return ::posix_spawn(&arbiter, words[0], nullptr, &alone, words.data(), variables.data());
}

}  // namespace

void Meeting::fill(const char* its_host_socket, const char* its_directory, const char* its_spill,
                   const char* its_program) {
  print_to(host_socket, "%s", given_or(its_host_socket, kDefaultHostSocket));
  print_to(directory, "/var/tmp/ckpt-share-%u", user);
  if (given_or(its_directory, nullptr) != nullptr) print_to(directory, "%s", its_directory);
  print_to(spill, "%s", given_or(its_spill, ""));
  print_to(program, "%s", given_or(its_program, ""));
}

int Meeting::connect_to_host() const { return connect_to_file(host_socket.data()); }

int Meeting::connect() const {
  // An arbiter that is only slow to accept is still the one to use.
  if (const int socket = connect_to_host(); socket >= 0 || errno == EAGAIN) return socket;
  std::array<char, PATH_MAX + 16> path{};
  print_to(path, "%s/%s", directory.data(), kSocketName);
  const int socket = connect_to_file(path.data());
  ucred peer{};
  socklen_t size = sizeof peer;
  if (socket < 0) return -1;
  // Another user may have made the directory first.
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == user)
    return socket;
  errno = EPERM;
  return close_keeping_errno(socket);
}

void Meeting::start_arbiter() const {
  if (program[0] == '\0') return;
  constexpr std::size_t kStackBytes = std::size_t{256} << 10U;
  std::vector<char> stack(kStackBytes);
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t between = ::clone(spawn_arbiter, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK,
                                const_cast<Meeting*>(this));
  if (between > 0) ::waitpid(between, nullptr, static_cast<int>(__WCLONE));
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

bool make_own_directory(const char* path) {
  struct stat found {};
  if ((::mkdir(path, 0700) != 0 && errno != EEXIST) || ::lstat(path, &found) != 0) return false;
  errno = EPERM;
  return S_ISDIR(found.st_mode) && found.st_uid == ::geteuid() && (found.st_mode & 022U) == 0;
}

}  // namespace ckpt::parking
