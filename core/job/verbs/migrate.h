#pragma once

#include "core/job/context.h"

// The source's side of a migration. The target's is in migration/target.h.
namespace ckpt {

struct MigrateOptions {
  pid_t pid = 0;
  PeerAddress target;
  Arrival arrival;  ///< But for its ID.
  bool precopy = false;
  Compression compression = Compression::kAuto;
  std::optional<Path> spool;
  PauseOptions pause;
};

/// `ckpt migrate`. At no time do both copies run. If it throws kUndone or kRefused, the job runs
/// here as before.
void migrate(const Context& context, MigrateOptions options);

}  // namespace ckpt
