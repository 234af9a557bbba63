#include "core/os/subprocess.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "core/base/error.h"
#include "core/base/ranges.h"
#include "core/base/scope_exit.h"
#include "core/os/oom_victim.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  return transformed(strings,
                     [](const std::string& one) { return const_cast<char*>(one.c_str()); });
}

void arrange_descriptors(posix_spawn_file_actions_t& actions, const std::map<int, int>& wanted) {
  // By way of unused numbers, since one descriptor's target may be another's source.
  int spare = 3;
  for (const auto& [theirs, ours] : wanted) spare = std::max({spare, theirs + 1, ours + 1});
  int next = spare;
  for (const auto& [theirs, ours] : wanted)
    posix_spawn_file_actions_adddup2(&actions, ours, next++);
  next = spare;
  for (const auto& [theirs, ours] : wanted) {
    posix_spawn_file_actions_adddup2(&actions, next++, theirs);
  }
  for (int fd = 0; fd < 3; ++fd) {
    if (!wanted.contains(fd))
      posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
  }
  posix_spawn_file_actions_addclosefrom_np(
      &actions, wanted.empty() ? 3 : std::max(3, wanted.rbegin()->first + 1));
}

}  // namespace

Subprocess::Subprocess(const Options& options) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&actions);
  posix_spawnattr_init(&attributes);
  const ScopeExit destroy([&] {
    posix_spawn_file_actions_destroy(&actions);
    posix_spawnattr_destroy(&attributes);
  });
  arrange_descriptors(actions, options.descriptors);
  if (!options.directory.empty()) {
    posix_spawn_file_actions_addchdir_np(&actions, options.directory.c_str());
  }
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSIGMASK | (options.own_session ? POSIX_SPAWN_SETSID : 0));

  std::vector<char*> arguments = c_strings(options.command);
  std::vector<char*> environment = c_strings(options.environment);
  for (char** variable = environ; *variable != nullptr; ++variable) {
    // Of two with one name, getenv takes the first and a shell the last.
    const std::string_view name(*variable, std::strcspn(*variable, "=") + 1);
    if (std::ranges::none_of(options.environment,
                             [&](const std::string& own) { return own.starts_with(name); }))
      environment.push_back(*variable);
  }
  arguments.push_back(nullptr);
  environment.push_back(nullptr);
  const FormerOomScore inherited;
  if (const int error_number = ::posix_spawnp(&pid_, arguments[0], &actions, &attributes,
                                              arguments.data(), environment.data())) {
    const std::string place = options.directory.empty() ? "" : " in " + options.directory.string();
    throw os_error("run " + options.command[0] + place, error_number);
  }
  handle_ = UniqueFd(static_cast<int>(::syscall(SYS_pidfd_open, pid_, 0)));
  if (!handle_) {
    const int error_number = errno;
    kill();
    throw os_error("watch " + options.command[0], error_number);
  }
}

Subprocess::~Subprocess() { kill(); }

std::optional<int> Subprocess::wait(Duration patience) {
  int status = 0;
  if (!status_ && wait_readable(handle_.get(), patience) && ::waitpid(pid_, &status, 0) == pid_) {
    status_ = shell_status(status);
  }
  return status_;
}

void Subprocess::signal(int number) const {
  ::syscall(SYS_pidfd_send_signal, handle_.get(), number, nullptr, 0);
}

void Subprocess::kill() {
  if (status_) return;
  ::kill(pid_, SIGKILL);
  int status = 0;
  while (::waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  status_ = shell_status(status);
}

OutputCapture::OutputCapture() : file_(::memfd_create("output", MFD_CLOEXEC)) {
  if (!file_) throw os_error("create a memfd", errno);
}

std::string OutputCapture::text() const { return read_text(path_through(fd())).value_or(""); }

int shell_status(int wait_status) {
  return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

bool wait_readable(int fd, Duration patience) {
  pollfd watched{fd, POLLIN, 0};
  return ::poll(&watched, 1, static_cast<int>(patience.count())) > 0;
}

Path own_program() {
  const Path link = proc_path(::getpid(), "exe");
  const Path file = link_target(link);
  return is_same_file(file, link) ? file : link;
}

}  // namespace ckpt
