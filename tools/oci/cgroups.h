#pragma once

#include "core/os/cgroups.h"
#include "core/os/procfs.h"

namespace ckpt {

/// The cgroup at `path` in the hierarchy of `known`.
Cgroup beside(Cgroup known, const std::string& path);

/// Moves the process to each of those that exists and can be written to here.
void move_to_cgroups(const std::vector<Cgroup>& cgroups, pid_t pid);

/// An idle child that stays in this process's present cgroups for as long as this lives. systemd
/// ends a scope that is empty, and its limits and its filter of devices go with it.
class Placeholder {
 public:
  Placeholder();
  Placeholder(const Placeholder&) = delete;
  Placeholder& operator=(const Placeholder&) = delete;
  ~Placeholder();

 private:
  ProcessId child_;
};

/// Thaws a cgroup for as long as this lives, if it is frozen. The driver answers only in a job that
/// runs, and container engines pause a container before its checkpoint.
class Thaw {
 public:
  /// `cgroup` may be empty.
  explicit Thaw(const Path& cgroup);
  Thaw(const Thaw&) = delete;
  Thaw& operator=(const Thaw&) = delete;
  ~Thaw();

  bool was_frozen() const { return !thawed_.empty(); }

 private:
  Path thawed_;
};

}  // namespace ckpt
