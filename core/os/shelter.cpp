#include "core/os/shelter.h"

#include <unistd.h>

#include <algorithm>

#include "core/os/cgroups.h"

namespace ckpt {

Shelter::Shelter(pid_t job) {
  const std::vector<Cgroup> jobs = Cgroup::all_of(job);
  for (const Cgroup& ours : Cgroup::all_of(::getpid())) {
    const auto theirs = std::ranges::find(jobs, ours.controllers, &Cgroup::controllers);
    if (theirs == jobs.end() || ours.contains(*theirs)) continue;
    // The top first, since the job may be close to the limits of its own cgroup.
    std::vector<Path>& ways = ways_out_.emplace_back(std::vector{ours.top, theirs->directory});
    std::erase_if(ways, [&](const Path& way) {
      return way.empty() || way == ours.directory ||
             ::access((way / "cgroup.procs").c_str(), W_OK) != 0;
    });
  }
}

bool Shelter::is_reachable() const {
  return std::ranges::none_of(ways_out_, &std::vector<Path>::empty);
}

void Shelter::take_in(pid_t pid) const {
  for (const std::vector<Path>& ways : ways_out_) {
    for (const Path& way : ways) {
      if (move_to_cgroup(way, pid)) break;
    }
  }
}

}  // namespace ckpt
