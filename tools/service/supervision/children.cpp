#include "tools/service/supervision/children.h"

#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "core/base/ranges.h"
#include "core/os/namespaces.h"
#include "core/os/procfs.h"

namespace ckpt::service {

// Where SIGCHLD is ignored, the kernel keeps no status.
Children::Children() { static_cast<void>(std::signal(SIGCHLD, SIG_DFL)); }

void Children::reap() {
  int status = 0;
  for (pid_t ended = 0; (ended = ::waitpid(-1, &status, WNOHANG)) > 0;) {
    if (is_expected(ended)) {
      statuses_[ended] = status;
    } else {
      unexpected_status_ = status;
    }
  }
}

pid_t Children::adopt(pid_t job) {
  const pid_t parent = status_or_blank(job).parent;
  const std::vector<pid_t> children = all();
  const auto holder = std::ranges::find_if(children, [&](pid_t child) {
    return child == job || child == parent || (parent == 0 && is_our_init(child));
  });
  if (holder != children.end()) {
    expect(*holder);
    return *holder;
  }
  statuses_[job] = unexpected_status_.value_or(SIGKILL);
  return job;
}

std::optional<int> Children::take_status(pid_t child) {
  reap();
  const std::optional<int> status = statuses_.at(child);
  if (status) statuses_.erase(child);
  return status;
}

std::vector<pid_t> Children::all() {
  const Path list = proc_path(::getpid(), fmt::format("task/{}/children", ::getpid()));
  return transformed(lines_of(list, " \n"), [](const std::string& child) {
    return static_cast<pid_t>(leading_number(child).value_or(0));
  });
}

}  // namespace ckpt::service
