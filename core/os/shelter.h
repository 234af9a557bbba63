#pragma once

#include <sys/types.h>

#include <vector>

#include "core/base/file.h"

namespace ckpt {

/// A place for the few processes of ckpt's whose death would harm a job. systemd, Slurm and
/// Kubernetes stop a program by signalling its whole cgroup, in a hierarchy of their choice. The
/// shelter is outside this process's cgroup in every hierarchy, except where such a signal would
/// reach the job as well.
class Shelter {
 public:
  explicit Shelter(pid_t job);

  /// False if whatever signals our cgroup signals the job too.
  bool is_needed() const { return !ways_out_.empty(); }
  /// Whether each hierarchy that must be left is mounted so that it can be.
  bool is_reachable() const;
  /// Moves the process there, as far as the kernel allows. It may take some milliseconds.
  void take_in(pid_t pid) const;

 private:
  // For each hierarchy, the cgroups that would do, the best first.
  std::vector<std::vector<Path>> ways_out_;
};

}  // namespace ckpt
