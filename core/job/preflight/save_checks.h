#pragma once

#include "core/job/preflight/survey.h"
#include "core/store/snapshot_ref.h"

// What stands in the way of saving or migrating a job. The verbs enforce these lists, and `check`
// prints them.
namespace ckpt {

/// Completes `survey`, and adds what keeps the job from being paused and dumped.
void check_job(const Context& context, Survey& survey, EngineChoice engine, Blockers& blockers);

/// Adds what keeps `target` from taking the job, and returns what is known of its storage.
DestinationFacts check_migration(const Context& context, Survey& survey, MigrationTarget& target,
                                 const Arrival& arrival, const SnapshotRef& destination,
                                 Blockers& blockers);

/// Whether the process was forked from a CUDA process, and so can do without the GPU's devices.
bool holds_useless_devices(const Survey& survey, ProcessId id);

}  // namespace ckpt
