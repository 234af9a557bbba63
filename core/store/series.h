#pragma once

#include "core/store/places.h"

// A job's numbered snapshots.
namespace ckpt {

struct NextInSeries {
  SnapshotRef snapshot;          ///< Under the next number that nothing is in the way of.
  std::vector<Listing> earlier;  ///< Those that can be read, oldest first.
};

NextInSeries next_in(const Collection& series);

/// Checks now what the next snapshot of the series can take over from the newest.
CheckedParts check_newest(Pipeline& pipeline, const Collection& series);

/// Refuses unless the newest whole snapshot, if there is one, is of the command that `pid` runs.
/// Another job's snapshots would soon be all that the series has.
void refuse_another_job(const NextInSeries& next, pid_t pid);

struct PassedOver {
  std::string location;
  Error error;
};

/// Calls `use` with the snapshot at `location`. If that is a series, it does so with the newest,
/// and with the next older one each time that `use` finds damage, which it notes in `passed_over`.
void use_newest_whole(Pipeline& pipeline, Places& places, const Location& location,
                      std::vector<PassedOver>& passed_over,
                      const std::function<void(const SnapshotRef&)>& use);

}  // namespace ckpt
