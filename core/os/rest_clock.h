#pragma once

#include <sys/types.h>

#include "core/base/units.h"

namespace ckpt {

/// Counts the time for which no thread of a process tree runs, or waits for a core or for the disk.
/// A busy host does not add to it, so it tells a program that hangs from one that is held up.
class RestClock {
 public:
  static constexpr Duration kStep{100};

  explicit RestClock(pid_t root) : root_(root) {}

  /// Call it often: it looks at the tree once in each step, and counts no step that it has missed.
  Duration read();

 private:
  pid_t root_;
  Clock::time_point last_look_ = Clock::now();
  Duration rest_{0};
};

}  // namespace ckpt
