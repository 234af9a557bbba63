#pragma once

#include "core/job/placement.h"
#include "core/process/reattachment.h"

namespace ckpt {

struct RestoreRequest {
  PlacementRequest placement;
  Redirections redirections;
  std::optional<Path> pid_file;
  /// The record of a migration. The job then stays frozen, and none of its code has run.
  Path arrival;
};

/// `ckpt restore`. The job becomes a descendant of this process, which must have no others. If it
/// throws, nothing of the job is left, and the snapshot is as it was.
void restore(const Context& context, Place& source, const RestoreRequest& request);

}  // namespace ckpt
