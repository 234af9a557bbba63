#pragma once

#include <set>

#include "core/store/places.h"
#include "core/store/retention.h"

// A job on several nodes has one series. Its snapshots are those of node 0, and each names the
// other nodes' parts. Those have the same number, in a series of each node's own.
namespace ckpt {

inline constexpr unsigned kNodesMax = 1024;

/// Where node `rank` keeps its parts of `series`. For node 0, that is the series itself.
Location place_of_parts(Location series, unsigned rank);
/// Whether a series at `address` is such a place.
bool is_place_of_parts(const std::string& address);
/// Nothing unless the snapshot at `address` is named as a series' are.
std::optional<Location> series_of(const std::string& address);
/// The nodes other than node 0 that have such a place beside `series`.
std::set<unsigned> ranks_with_parts(const Collection& series);

/// Where node `rank`'s part of node 0's snapshot `whole` is, or is to be.
SnapshotRef part_of(Places& places, const SnapshotRef& whole, unsigned rank);
/// Throws a kDamaged error unless that part is the one that `manifest`, of `whole`, names.
Snapshot open_part(Places& places, const SnapshotRef& whole, const Manifest& manifest,
                   unsigned rank, Trust trust);

inline constexpr std::uint64_t kAllParts = UINT64_MAX;

/// Removes those of `parts` whose numbers are below `end`, and not among the sorted numbers that
/// the series has `used`. A later one may be about to get its snapshot.
Pruned remove_unused_parts(Housekeeper& housekeeper, const std::vector<std::uint64_t>& used,
                           const Collection& parts, std::uint64_t end);

}  // namespace ckpt
