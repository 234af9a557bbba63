#pragma once

#include "core/job/context.h"
#include "core/process/saved_files/comparison.h"

// The directories that ckpt's commands and paused jobs rely on finding where they are.
namespace ckpt {

/// A blocker for each that replacing the `differences` would disturb: that of `snapshot`, and those
/// of a paused job, a command under way or a server, on whatever host.
std::vector<Blocker> places_in_the_way(const Context& context, const Snapshot& snapshot,
                                       const FileDifferences& differences);

}  // namespace ckpt
