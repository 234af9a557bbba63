#include "tools/service/guardian.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "core/base/error.h"
#include "core/os/shelter.h"
#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

// Whoever reads the command's output must see its end when the command has gone.
void keep_only(int line, int as) {
  ::dup2(line, as);
  const int nothing = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) ::dup2(nothing, fd);
  ::closefrom(as + 1);
}

[[noreturn]] void stand_guard(int line, const std::function<void()>& rescue) noexcept {
  constexpr int kLine = STDERR_FILENO + 1;
  ::setsid();
  keep_only(line, kLine);
  char word = 0;
  if (::recv(kLine, &word, 1, 0) == 0) rescue();
  std::_Exit(0);
}

}  // namespace

Guardian::Guardian(pid_t job, const std::function<void()>& rescue) {
  const Shelter shelter(job);
  if (!shelter.is_needed()) return;
  UniqueFd theirs;
  std::tie(line_, theirs) = make_socket_pair();
  // It is a grandchild, so that a kill of our process tree misses it too.
  const pid_t child = ::fork();
  if (child < 0) throw os_error("start a guardian", errno);
  if (child == 0) {
    ::prctl(PR_SET_NAME, "ckpt-guardian");
    shelter.take_in(::getpid());
    if (::fork() == 0) stand_guard(theirs.get(), rescue);
    std::_Exit(0);
  }
  ::waitpid(child, nullptr, 0);
}

void Guardian::dismiss() const {
  if (line_) ::send(line_.get(), "", 1, MSG_NOSIGNAL);
}

}  // namespace ckpt
