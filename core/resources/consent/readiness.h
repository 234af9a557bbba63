#pragma once

#include <vector>

#include "core/base/cancellation.h"
#include "core/base/units.h"
#include "core/resources/consent/job_memfds.h"

namespace ckpt {

/// A job that has got ready for its pause, as Python's ckpt.on_snapshot() and ckpt.end_of_step()
/// let it. See docs/replicas.md. Its processes wait at the end of a step until this is destroyed,
/// or for a few seconds, so pause it at once.
class ReadyJob {
 public:
  /// The job runs meanwhile. One that is not ready within `timeout`, or within a few of its usual
  /// steps, is left as it is: only `cancellation` makes this throw. A `timeout` of 0 is no limit.
  ReadyJob(const std::vector<pid_t>& tree, Duration timeout, const Cancellation& cancellation);

 private:
  std::vector<JobMemfd> files_;
};

}  // namespace ckpt
