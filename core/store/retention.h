#pragma once

#include "core/base/blockers.h"
#include "core/base/units.h"
#include "core/store/collection.h"

namespace ckpt {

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

/// Lists, deletes and prunes snapshots. Use it from one thread.
class Housekeeper {
 public:
  /// The job that may need the snapshot in a directory to recover, if any. Called on any thread.
  using UserOf = std::function<std::optional<pid_t>(const Path&)>;

  Housekeeper(Pipeline& pipeline, Blockers warnings, UserOf user_of)
      : pipeline_(pipeline), warnings_(std::move(warnings)), user_of_(std::move(user_of)) {}

  /// Those of the collection's snapshots that have all of `labels`, oldest first. One that cannot
  /// be read gives a warning instead.
  std::vector<Listing> list(const Collection& collection, const std::vector<KeyValue>& labels);
  /// As Repository::remove, but it also refuses a snapshot that has a user.
  void remove(Repository& repository, const Listing& snapshot) const;
  /// Removes those of `snapshots`, which are oldest first, that are not to stay, and what dead
  /// commands have left. One that cannot be removed stays, with a warning. So do the newest if they
  /// are damaged, and they do not count.
  Pruned prune(Repository& repository, std::vector<Listing> snapshots, const Retention& retention);

 private:
  std::vector<std::size_t> choose_unwanted(Repository& repository,
                                           const std::vector<Listing>& snapshots,
                                           Retention retention);

  Pipeline& pipeline_;
  Blockers warnings_;
  const UserOf user_of_;
};

}  // namespace ckpt
