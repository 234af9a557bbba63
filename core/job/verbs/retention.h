#pragma once

#include "core/job/context.h"
#include "core/store/collection.h"

// `ckpt list`, `delete` and `prune`.
namespace ckpt {

/// Those of the collection's snapshots that have all of `labels`, oldest first. One that cannot be
/// read gives a warning instead.
std::vector<Listing> list_snapshots(const Context& context, const Collection& collection,
                                    const std::vector<KeyValue>& labels);

/// As Repository::remove, but it also refuses one that a command on this host may need to recover.
void delete_snapshot(const Context& context, Repository& repository, const Listing& snapshot);

/// A snapshot stays if either rule keeps it. With neither, all stay.
struct Retention {
  std::optional<unsigned> newest;
  std::optional<Duration> within;
  bool is_dry_run = false;
};

struct Pruned {
  std::vector<Listing> kept;
  std::vector<Listing> removed;
  std::optional<Error> failure;  ///< The first, other than that a snapshot is in use or unreadable.
};

/// Removes those of `snapshots`, which are oldest first, that are not to stay, and what dead
/// commands have left. One that cannot be removed stays, with a warning. So do the newest if they
/// are damaged, and they do not count.
Pruned prune(const Context& context, Repository& repository, std::vector<Listing> snapshots,
             const Retention& retention);

}  // namespace ckpt
