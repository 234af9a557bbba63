#pragma once

#include "core/base/blockers.h"
#include "core/job/context.h"

// Whether a snapshot fits where it is to go.
namespace ckpt {

/// Adds what is wrong with `place` for `bytes`, and returns what else is known of it.
DestinationFacts check_destination(const Context& context, SnapshotRef& place, bool replace,
                                   std::uint64_t bytes, Blockers& blockers);

/// Adds a blocker if one of `pids` works in a directory that the snapshot would replace, or has it
/// open.
void check_not_held(const SnapshotRef& place, const DestinationFacts& facts,
                    const std::vector<pid_t>& pids, Blockers& blockers);

/// The user's choice, except that `auto` compresses all where the job would not fit otherwise.
Compression compression_for(const Context& context, const DestinationFacts& destination,
                            std::uint64_t bytes);

}  // namespace ckpt
