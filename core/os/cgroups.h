#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "core/base/file.h"

namespace ckpt {

/// A cgroup in one hierarchy. Version 1 has several hierarchies, and a host may have both versions.
struct Cgroup {
  std::string controllers;  ///< As /proc/PID/cgroup lists them: empty in version 2.
  std::string path;         ///< Within the hierarchy.
  Path top;                 ///< Where the hierarchy is mounted. Empty if it is not.
  Path directory;           ///< Empty unless that mount shows this cgroup.

  /// The process's cgroup in each hierarchy. None if it has ended.
  static std::vector<Cgroup> all_of(pid_t pid);

  /// Whether its hierarchy may have that controller, as that of version 2 always may.
  bool has(std::string_view controller) const;
  /// Whether `other`, of the same hierarchy, is this one or lies below it.
  bool contains(const Cgroup& other) const;
};

/// From now on this process's memory counts against no cgroup's limit, if the kernel allows that.
void leave_memory_limit();

/// Moves the process into the cgroup at `directory`. False, with errno set, if the kernel refuses.
bool move_to_cgroup(const Path& directory, pid_t pid);

}  // namespace ckpt
