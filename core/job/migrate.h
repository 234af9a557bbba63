#pragma once

#include "core/job/context.h"
#include "core/job/journal.h"

// The source's side of a migration. The target's is in arrival.h.
namespace ckpt {

struct MigrateRequest {
  pid_t pid = 0;
  PeerAddress target;
  Arrival arrival;  ///< But for its ID.
  bool precopy = false;
};

/// `ckpt migrate`. At no time do both copies run. If it throws kUndone or kRefused, the job runs
/// here as before.
void migrate(const Context& context, const MigrateRequest& request);

}  // namespace ckpt
