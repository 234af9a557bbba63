#pragma once

#include "core/job/verbs/save.h"
#include "core/store/location.h"

// A job's numbered snapshots.
namespace ckpt {

struct SeriesOptions {
  unsigned keep = 2;
  /// Refuse unless the newest snapshot, if there is one, is of the same command.
  bool checks_job = false;
};

/// Saves the job as the next of the series, on the strength of the last, and only then removes the
/// oldest. Returns its address.
std::string save_next(const Context& context, const Collection& series, SaveOptions save_options,
                      const SeriesOptions& options);

struct PassedOver {
  std::string location;
  Error error;
};

/// Calls `use` with the snapshot at `location`. If that is a series, it does so with the newest,
/// and with the next older one each time that `use` finds damage, which it notes in `passed_over`.
void use_newest_whole(const LocationResolver& locations, const Location& location,
                      std::vector<PassedOver>& passed_over,
                      const std::function<void(SnapshotRef&)>& use);

}  // namespace ckpt
