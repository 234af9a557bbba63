#pragma once

#include <map>
#include <vector>

#include "core/base/file.h"
#include "core/format/manifest.h"

namespace ckpt {

/// By the IDs that the job itself sees.
struct ProbedThreads {
  std::map<pid_t, ThreadState> states;
  std::vector<pid_t> with_keys;  ///< In a keyring of the thread's or its process's own.
  std::vector<pid_t> with_landlock;
  bool may_have_area_flags = false;  ///< Some area may be sealed, or locked page by page.
};

/// Makes core/probe a plugin of the CRIU that will dump from the private `directory`.
class ThreadProbe {
 public:
  /// `is_outside` if CRIU runs in our PID namespace, and the job in another.
  ThreadProbe(Path directory, bool is_outside);

  /// What CRIU must inherit.
  std::map<int, int> descriptors() const;
  /// Once CRIU has seen all of the job, which must still be frozen.
  ProbedThreads findings() const;

 private:
  Path directory_;
  bool is_outside_;
  UniqueFd library_;
};

}  // namespace ckpt
