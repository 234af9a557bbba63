#pragma once

#include "core/job/survey.h"

namespace ckpt {

struct SaveRequest {
  pid_t pid = 0;
  SnapshotRef& destination;
  std::optional<Path> parent;  ///< Only for a destination on this host.
  bool stop = false;
  bool replace = false;
};

/// `ckpt save`. If it throws kUndone or kRefused, the job runs as before.
void save(const Context& context, const SaveRequest& request);

}  // namespace ckpt
