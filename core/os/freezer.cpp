#include "core/os/freezer.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/os/cgroups.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

bool is_version_1(const Path& freezer) {
  return ::access((freezer / "freezer.state").c_str(), F_OK) == 0;
}

}  // namespace

bool is_set_frozen(const Path& cgroup) {
  return read_text(cgroup / "freezer.state").value_or("THAWED\n") != "THAWED\n" ||
         read_text(cgroup / "cgroup.freeze") == "1\n";
}

void set_frozen(const Path& cgroup, bool is_frozen) {
  const bool is_old = is_version_1(cgroup);
  const Path control = cgroup / (is_old ? "freezer.state" : "cgroup.freeze");
  const char* word = is_frozen ? (is_old ? "FROZEN" : "1") : (is_old ? "THAWED" : "0");
  write_all(open_file(control, O_WRONLY).get(), text_bytes(word), control);
}

bool has_frozen(const Path& cgroup) {
  return is_version_1(cgroup) ? read_text(cgroup / "freezer.state") == "FROZEN\n"
                              : keyed_number(cgroup / "cgroup.events", "frozen") == 1;
}

std::optional<Path> freezer_for(pid_t pid, const std::string& name) {
  std::optional<Path> found;
  for (const Cgroup& cgroup : Cgroup::all_of(pid)) {
    if (cgroup.directory.empty() || ::access(cgroup.directory.c_str(), W_OK) != 0) continue;
    Path freezer = cgroup.directory / ("ckpt-frozen-" + name);
    // Version 2 is preferred, since SIGKILL still ends a process that it has frozen.
    if (cgroup.controllers.empty()) return freezer;
    if (cgroup.has("freezer")) found = freezer;
  }
  return found;
}

void freeze(pid_t pid, const Path& freezer, const Cancellation& cancellation) {
  if ((::mkdir(freezer.c_str(), 0755) != 0 && errno != EEXIST) || !move_to_cgroup(freezer, pid))
    throw os_error(fmt::format("move process {} to {}", pid, freezer.string()), errno);
  set_frozen(freezer, true);
  poll_until([&] { return has_frozen(freezer); }, "the job to freeze", cancellation, Duration(1));
}

void thaw(const Path& freezer) noexcept {
  // A process that runs again may fork before it has been moved, and one that was killed stays for
  // a moment.
  constexpr int kTriesMax = 1000;
  try {
    if (::access(freezer.c_str(), F_OK) != 0) return;
    set_frozen(freezer, false);
    for (int tries = 0; tries < kTriesMax && ::rmdir(freezer.c_str()) != 0 && errno == EBUSY;
         ++tries) {
      for (const std::string& pid : lines_of(freezer / "cgroup.procs")) {
        // 0 stands for a process that our PID namespace does not show, and would move us.
        if (const auto number = leading_number(pid).value_or(0))
          move_to_cgroup(freezer.parent_path(), static_cast<pid_t>(number));
      }
      std::this_thread::sleep_for(Duration(1));
    }
  } catch (const std::exception& error) {
    log::error(error.what(), fmt::format("Thaw the cgroup {} yourself.", freezer.string()));
  }
}

}  // namespace ckpt
