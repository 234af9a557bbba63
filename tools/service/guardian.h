#pragma once

#include <functional>

#include "core/base/file.h"

namespace ckpt {

/// A process outside ckpt's cgroup, which acts if a kill of that whole cgroup leaves nobody to
/// recover the job. None is started where such a kill would take the job too.
class Guardian {
 public:
  /// `rescue` runs in that process, once this one and all its later forks have died without a
  /// dismiss(). It has no standard streams there. Call this before starting any thread.
  Guardian(pid_t job, const std::function<void()>& rescue);

  /// The command has a result, and so the guardian ends. A later fork may call this too.
  void dismiss() const;

 private:
  UniqueFd line_;
};

}  // namespace ckpt
