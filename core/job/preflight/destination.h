#pragma once

#include "core/job/context.h"
#include "core/resources/job_resources.h"
#include "core/store/snapshot_ref.h"

// Whether a snapshot fits where it is to go.
namespace ckpt {

struct DestinationUse {
  bool replace = false;
  std::uint64_t bytes = 0;
  /// The job's files, none of which may be a directory that the snapshot would replace.
  std::span<const HeldFile> held_files;
};

/// Adds what is wrong with `destination`, and returns what else is known of it.
DestinationFacts check_destination(const Context& context, const SnapshotRef& destination,
                                   const DestinationUse& use, Blockers& blockers);

/// The user's choice, except that `auto` compresses all where the job would not fit otherwise.
Compression compression_for(Compression chosen, const DestinationFacts& destination,
                            std::uint64_t bytes);

}  // namespace ckpt
