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

/// Adds a blocker for each file that the restore or the job's output could not be written to.
void check_outputs(const Manifest& manifest, const RestoreRequest& request, Blockers& blockers);

/// `ckpt restore`. The job becomes a descendant of this process, which must have no others. If it
/// throws, nothing of the job is left, and the snapshot is as it was.
void restore(const Context& context, SnapshotRef& source, const RestoreRequest& request);

}  // namespace ckpt
