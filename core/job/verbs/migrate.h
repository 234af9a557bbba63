#pragma once

#include "core/job/preflight/survey.h"

// The source's side of a migration. The target's is in migration/target.h.
namespace ckpt {

struct MigrateOptions {
  pid_t pid = 0;
  RestoreOptions restore;
  bool precopy = false;
};

/// The preflight of migrate(), which `check` runs too. It completes `survey`, and adds what is in
/// the way at either end. It leaves out the job if `survey` is empty.
DestinationFacts check_migration(const Context& context, Survey& survey, const Peer& target,
                                 const Arrival& arrival, Blockers& blockers);

/// What the target of a new migration is to be told.
Arrival new_arrival(const Context& context, const RestoreOptions& options);

/// `ckpt migrate`. At no time do both copies run. If it throws kUndone or kRefused, the job runs
/// here as before.
void migrate(const Context& context, const PeerAddress& target, const MigrateOptions& options);

}  // namespace ckpt
