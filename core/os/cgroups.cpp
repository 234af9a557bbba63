#include "core/os/cgroups.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "core/format/manifest.h"
#include "core/os/mounts.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

bool is_hierarchy_of(const Mount& mount, const Cgroup& cgroup) {
  if (cgroup.controllers.empty()) return mount.type == "cgroup2";
  return mount.type == "cgroup" &&
         std::ranges::count(split(mount.options, ","), split(cgroup.controllers, ",")[0]) > 0;
}

}  // namespace

std::vector<Cgroup> Cgroup::all_of(pid_t pid) {
  const std::vector<Mount> mounts = mounts_of(::getpid());
  std::vector<Cgroup> cgroups;
  for (std::string_view line : lines_of(proc_path(pid, "cgroup"))) {
    line.remove_prefix(line.find(':') + 1);
    Cgroup cgroup{std::string(line.substr(0, line.find(':'))),
                  std::string(line.substr(line.find(':') + 1))};
    for (const Mount& mount : mounts) {
      // A mount that another one covers stays in the table.
      if (!is_hierarchy_of(mount, cgroup) || !cgroup.directory.empty() ||
          ::access((mount.point + "/cgroup.procs").c_str(), F_OK) != 0)
        continue;
      cgroup.top = mount.point;
      const Path below = Path(cgroup.path).lexically_relative(mount.root);
      if (!below.empty() && *below.begin() != "..")
        cgroup.directory = below == "." ? cgroup.top : cgroup.top / below;
    }
    cgroups.push_back(std::move(cgroup));
  }
  return cgroups;
}

bool Cgroup::has(std::string_view controller) const {
  return controllers.empty() || std::ranges::count(split(controllers, ","), controller) > 0;
}

// Paths start at our cgroup namespace's root, and one outside it begins with "/..".
bool Cgroup::contains(const Cgroup& other) const {
  if (path == other.path) return true;
  return path == "/" ? !lies_within(other.path, "/..") : lies_within(other.path, path);
}

void leave_memory_limit() {
  const std::vector<Cgroup> ours = Cgroup::all_of(::getpid());
  // The kernel lists version 2 last, and it lacks the controllers that version 1 has.
  const auto memory =
      std::ranges::find_if(ours, [](const Cgroup& one) { return one.has("memory"); });
  if (memory != ours.end() && !memory->top.empty()) move_to_cgroup(memory->top, ::getpid());
}

bool move_to_cgroup(const Path& directory, pid_t pid) {
  const UniqueFd members = try_open(directory / "cgroup.procs", O_WRONLY);
  const std::string text = std::to_string(pid);
  return members && ::write(members.get(), text.data(), text.size()) > 0;
}

}  // namespace ckpt
