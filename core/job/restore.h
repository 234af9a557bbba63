#pragma once

#include "core/job/placement.h"
#include "core/process/attachments.h"

namespace ckpt {

struct RestoreRequest {
  Path source;
  PlacementRequest placement;
  Redirections redirections;
  std::optional<Path> pid_file;
};

/// `ckpt restore`. The job becomes a descendant of this process, which must have no others. If it
/// throws, nothing of the job is left, and the snapshot is as it was.
void restore(const Context& context, const RestoreRequest& request);

}  // namespace ckpt
