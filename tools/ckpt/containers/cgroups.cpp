#include "tools/ckpt/containers/cgroups.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/process/container/mounts.h"

namespace ckpt {

Cgroups cgroups_of(pid_t pid) {
  const std::string table = read_text(proc_path(pid, "cgroup")).value_or("");
  Cgroups cgroups;
  for (std::string_view line : split(table, "\n")) {
    line.remove_prefix(line.find(':') + 1);
    cgroups.emplace(line.substr(0, line.find(':')), line.substr(line.find(':') + 1));
  }
  return cgroups;
}

std::map<std::string, Path> directories_of(const Cgroups& cgroups) {
  std::map<std::string, Path> directories;
  for (const Mount& mount : mounts_of(::getpid())) {
    for (const auto& [controllers, path] : cgroups) {
      const bool is_its_hierarchy =
          controllers.empty()
              ? mount.type == "cgroup2"
              : mount.type == "cgroup" &&
                    std::ranges::count(split(mount.options, ","), split(controllers, ",")[0]) > 0;
      if (is_its_hierarchy && (mount.root == "/" || lies_within(path, mount.root)))
        directories[mount.point] = mount.point / Path(path).lexically_relative(mount.root);
    }
  }
  return directories;
}

void join(const Cgroups& cgroups) {
  for (const auto& [point, directory] : directories_of(cgroups)) {
    if (const UniqueFd members = try_open(directory / "cgroup.procs", O_WRONLY))
      write_all(members.get(), text_bytes("0"), directory);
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

void Thaw::set(const std::string& state) const {
  write_all(open_file(control_.value().file, O_WRONLY).get(), text_bytes(state), "the freezer");
}

Thaw::~Thaw() {
  if (!control_) return;
  try {
    // A runtime takes a cgroup that is still freezing for one that runs.
    for (int tries = 0; tries < 500; ++tries) {
      set(control_->frozen);
      if (read_text(control_->file) != "FREEZING\n") return;
      std::this_thread::sleep_for(kPollInterval);
    }
  } catch (const std::exception& error) {
    log::detail(error.what());  // the container has ended
  }
}

}  // namespace ckpt
