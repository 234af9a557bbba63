#pragma once

#include <map>

#include "core/os/procfs.h"

namespace ckpt {

/// The path in each hierarchy, by its controllers.
using Cgroups = std::map<std::string, std::string>;

Cgroups cgroups_of(pid_t pid);
/// By the mount point of each hierarchy that is mounted here.
std::map<std::string, Path> directories_of(const Cgroups& cgroups);
/// Moves this process, in each hierarchy that is mounted here.
void join(const Cgroups& cgroups);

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
/// runs, and engines pause a container before its checkpoint.
class Thaw {
 public:
  /// `cgroup` may be empty.
  explicit Thaw(const Path& cgroup) {
    if (cgroup.empty()) return;
    if (read_text(cgroup / "cgroup.freeze") == "1\n")
      control_ = {cgroup / "cgroup.freeze", "0", "1"};
    if (read_text(cgroup / "freezer.state").value_or("THAWED\n") != "THAWED\n")
      control_ = {cgroup / "freezer.state", "THAWED", "FROZEN"};
    if (control_) set(control_->thawed);
  }
  Thaw(const Thaw&) = delete;
  Thaw& operator=(const Thaw&) = delete;
  ~Thaw();

  bool was_frozen() const { return control_.has_value(); }

 private:
  struct Control {
    Path file;
    std::string thawed;
    std::string frozen;
  };

  void set(const std::string& state) const;

  std::optional<Control> control_;
};

}  // namespace ckpt
