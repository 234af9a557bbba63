#pragma once

#include <set>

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

inline constexpr std::uint64_t kAllParts = UINT64_MAX;

/// Removes those of `parts` whose snapshot `series` no longer has, and that are older than its
/// snapshot `end`. A later one may be about to get its snapshot.
Pruned remove_unused_parts(Housekeeper& housekeeper, const Collection& series,
                           const Collection& parts, std::uint64_t end);

}  // namespace ckpt
