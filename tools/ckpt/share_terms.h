#pragma once

#include <map>

#include "core/base/file.h"
#include "core/base/units.h"

namespace ckpt {

/// On which terms `ckpt run --share` shares its job's GPUs.
struct ShareTerms {
  std::int64_t priority = 0;
  std::optional<Duration> idle;
  std::optional<std::uint64_t> host_memory;
  std::optional<Path> spill;
};

/// Makes sure that an arbiter runs, and stays while this process lives. Returns the variables that
/// tell the job's trackers. Refuses if the arbiter or the spill directory cannot be had.
std::map<std::string, std::string> prepare_to_share(const ShareTerms& terms);

}  // namespace ckpt
