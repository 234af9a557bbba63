#pragma once

#include "core/store/places.h"

// A job's numbered snapshots.
namespace ckpt {

struct NextInSeries {
  SnapshotRef snapshot;          ///< Under the next number that nothing is in the way of.
  std::vector<Listing> earlier;  ///< Those that can be read, oldest first.
  std::vector<Listing> listed;   ///< All that is at the location.
};

NextInSeries next_in(const Collection& series);

/// For before a writer first touches the series' location.
void refuse_unless_writable(const NextInSeries& next);

/// Nothing if it is damaged, or has gone.
std::optional<Manifest> manifest_if_whole(const SnapshotRef& snapshot);

/// Checks now what the next snapshot of the series can take over from the newest.
CheckedParts check_newest(Pipeline& pipeline, const Collection& series);

struct PassedOver {
  std::string location;
  Error error;
};

/// Calls `use` with the snapshot at `location`. If that is a series, it does so with the newest,
/// and with the next older one each time that `use` finds damage, which it notes in `passed_over`.
void use_newest_whole(Pipeline& pipeline, Places& places, const Location& location,
                      std::vector<PassedOver>& passed_over,
                      const std::function<void(const SnapshotRef&)>& use);

/// The same with the snapshots of `series` that have `numbers`, of which there must be some.
void use_first_whole(Pipeline& pipeline, const Collection& series,
                     const std::vector<std::uint64_t>& numbers,
                     std::vector<PassedOver>& passed_over,
                     const std::function<void(const SnapshotRef&)>& use);

}  // namespace ckpt
