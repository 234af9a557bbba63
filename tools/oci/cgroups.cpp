#include "tools/oci/cgroups.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/os/cgroups.h"
#include "core/os/freezer.h"

namespace ckpt {

Cgroup beside(Cgroup known, const std::string& path) {
  const Path absolute = ("/" / Path(path)).lexically_normal();
  if (!known.directory.empty())
    known.directory =
        (known.directory / absolute.lexically_relative(known.path)).lexically_normal();
  known.path = absolute;
  return known;
}

void move_to_cgroups(const std::vector<Cgroup>& cgroups, pid_t pid) {
  for (const Cgroup& cgroup : cgroups) {
    if (cgroup.directory.empty() || ::access(cgroup.directory.c_str(), W_OK) != 0) continue;
    if (!move_to_cgroup(cgroup.directory, pid))
      throw os_error("move to the cgroup " + cgroup.directory.string(), errno);
  }
}

Placeholder::Placeholder() {
  const pid_t parent = ::getpid();
  const pid_t child = ::fork();
  if (child < 0) throw os_error("leave a process in the container's cgroup", errno);
  if (child == 0) {
    ::close_range(0, ~0U, 0);  // the runtime waits for the ends of its socket and pipes
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    while (::getppid() == parent) ::pause();
    ::_exit(0);
  }
  child_ = process_status(child).value_or(ProcessStatus{{child}}).id;
}

Placeholder::~Placeholder() {
  send_signal(child_, SIGKILL);
  ::waitpid(child_.pid, nullptr, 0);
}

Thaw::Thaw(const Path& cgroup) {
  if (cgroup.empty() || !is_set_frozen(cgroup)) return;
  set_frozen(cgroup, false);
  thawed_ = cgroup;
}

Thaw::~Thaw() {
  if (!was_frozen()) return;
  try {
    // A runtime takes a cgroup that is still freezing for one that runs.
    for (int tries = 0; tries < 500; ++tries) {
      set_frozen(thawed_, true);
      if (has_frozen(thawed_)) return;
      std::this_thread::sleep_for(kPollInterval);
    }
  } catch (const std::exception& error) {
    log::detail(error.what());  // the container has ended
  }
}

}  // namespace ckpt
