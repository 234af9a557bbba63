#pragma once

#include "core/base/blockers.h"
#include "core/base/units.h"
#include "core/store/places.h"
#include "core/store/series_record.h"

namespace ckpt {

/// A snapshot stays if either rule keeps it. With neither, all stay.
struct Retention {
  std::optional<unsigned> newest;
  std::optional<Duration> within;
  bool is_dry_run = false;
};

/// How a series stands. Snapshots go by their addresses.
struct SeriesReport {
  std::string location;
  std::string state;  ///< "running", "finished" or "stopped".
  std::vector<std::string> pinned;
};

/// Snapshots that retention counts together.
struct Shelf {
  Collection collection;
  std::vector<Listing> snapshots;  ///< Oldest first.
  SeriesRecord record;             ///< Blank unless some of them are a series.

  /// Whether they are nothing but a series.
  bool is_series() const { return collection.series_in(snapshots).size() == snapshots.size(); }
  /// Whether there is a series among them, or the record of one that has no snapshot.
  bool has_series() const {
    return record.revision > 0 || !collection.series_in(snapshots).empty();
  }
  SeriesReport report() const;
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
  /// The same for all that `location` stands for, with each series that is directly in it on a
  /// shelf of its own. The first shelf has the others, and may be empty.
  std::vector<Shelf> survey(Places& places, const Location& location,
                            const std::vector<KeyValue>& labels);
  /// As Repository::remove, but it also refuses a snapshot that has a user.
  void remove(Repository& repository, const Listing& snapshot) const;
  /// Removes the snapshots that are not to stay, and what dead commands have left. One that cannot
  /// be removed stays, with a warning. So do the newest if they are damaged, and they do not count.
  /// Nor do those that the job keeps crashing from. Those that the record pins stay.
  Pruned prune(Shelf shelf, const Retention& retention);
  Pruned remove_all(Repository& repository, std::vector<Listing> snapshots);
  /// Removes all of a series, and last its record. Refuses while it has a writer.
  Pruned remove_series(const Collection& series);

 private:
  Shelf shelf_of(const Collection& collection, std::vector<Listing> snapshots);
  std::vector<std::size_t> choose_unwanted(const Shelf& shelf, Retention retention);
  Pruned remove_some(Repository& repository, std::vector<Listing> snapshots,
                     const std::vector<std::size_t>& unwanted, bool is_dry_run);

  Pipeline& pipeline_;
  Blockers warnings_;
  const UserOf user_of_;
};

}  // namespace ckpt
