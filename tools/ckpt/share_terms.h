#pragma once

#include <map>

#include "core/base/file.h"
#include "core/base/units.h"
#include "core/tracker/parking/meeting.h"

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

/// Starts an arbiter again in place of the job's trackers. One that they started would be an orphan
/// of the job, which a job under `run --to` keeps.
class ArbiterKeeper {
 public:
  /// Changes the `variables` of prepare_to_share(), so that the trackers leave it to this.
  explicit ArbiterKeeper(std::map<std::string, std::string>& variables);

  /// Call it several times a second. It never waits for the arbiter.
  void look();

 private:
  const parking::Meeting meeting_;
  UniqueFd arbiter_;
  Clock::time_point next_start_;
};

}  // namespace ckpt
