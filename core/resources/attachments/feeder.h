#pragma once

#include <optional>
#include <vector>

#include "core/base/file.h"

// The feeder is a process that joins several inputs into one pipe, for a restored job.
namespace ckpt {

/// Returns a pipe that yields each of `sources` to its end, in turn. Its feeder ends after the
/// last, or when the pipe has no reader left.
UniqueFd start_feeder(const std::vector<int>& sources);

/// If this program was started as a feeder, plays that part and returns its exit status.
std::optional<int> run_as_feeder();

}  // namespace ckpt
