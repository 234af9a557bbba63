#include "core/store/retention.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "core/pipeline/pipeline.h"
#include "core/store/ledger.h"
#include "core/store/peer.h"

namespace ckpt {
namespace {

bool is_job_state(const Listing& snapshot) {
  return snapshot.summary.kind == SnapshotKind::kGpuState || is_migration_snapshot(snapshot.name);
}

// Checks the whole manifest and the index, which a listing has not read, but no record.
std::optional<Error> damage_to(Repository& repository, const Listing& snapshot) {
  try {
    repository.open(snapshot.name, Trust::kAnyOwner);
  } catch (const Error& error) {
    if (is_unreadable(error)) return error;
    if (error.id() == ErrorId::kPeerUnreachable || error.id() == ErrorId::kInterrupted) throw;
  }
  return std::nullopt;
}

// The indices of those among the first `count` snapshots that no rule keeps.
std::vector<std::size_t> unwanted_among(const Shelf& shelf, std::size_t count,
                                        const Retention& retention) {
  if (!retention.newest && !retention.within) return {};
  const auto within =
      std::chrono::ceil<std::chrono::seconds>(retention.within.value_or(Duration(0)));
  const std::string since =
      fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr) - within.count()));
  const auto is_recent = [&](const Listing& one) {
    return retention.within && one.summary.created >= since;
  };
  // In a series, what follows a recent snapshot is recent, and no clock can remove the newest.
  const bool is_series = shelf.is_series();
  const unsigned newest = retention.newest.value_or(is_series ? 1 : 0);
  const auto end = shelf.snapshots.begin() + static_cast<std::ptrdiff_t>(count);
  const auto first_recent = is_series ? std::find_if(shelf.snapshots.begin(), end, is_recent) : end;

  std::vector<std::size_t> unwanted;
  unsigned newer_good = 0;
  unsigned newer_bad = 0;
  for (auto one = end; one != shelf.snapshots.begin();) {
    --one;
    const std::optional<std::uint64_t> number = shelf.collection.number_of(one->name);
    const bool is_bad = number && shelf.record.crashes_from(*number) >= SeriesRecord::kCrashesMax;
    const bool is_among_newest = newer_good < newest && (!is_bad || newer_bad < newest);
    ++(is_bad ? newer_bad : newer_good);
    if (!is_among_newest && !is_recent(*one) && one < first_recent &&
        std::ranges::count(shelf.record.pinned, number) == 0)
      unwanted.push_back(static_cast<std::size_t>(one - shelf.snapshots.begin()));
  }
  std::ranges::reverse(unwanted);
  return unwanted;
}

}  // namespace

SeriesReport Shelf::report() const {
  const bool has_writer = record.lease && !record.lease->process.is_known_dead();
  SeriesReport report{collection.address(), has_writer           ? "running"
                                            : record.is_finished ? "finished"
                                                                 : "stopped"};
  for (const std::uint64_t number : collection.numbers_in(snapshots)) {
    if (std::ranges::count(record.pinned, number) > 0)
      report.pinned.push_back(collection.member(number).address());
  }
  return report;
}

// Damaged snapshots must not push out the last one that opens.
std::vector<std::size_t> Housekeeper::choose_unwanted(const Shelf& shelf, Retention retention) {
  std::size_t count = shelf.snapshots.size();
  std::vector<std::size_t> unwanted = unwanted_among(shelf, count, retention);
  if (unwanted.empty() || unwanted.back() == count - 1) return unwanted;
  for (; count > 0; --count) {
    const std::optional<Error> damage =
        damage_to(*shelf.collection.repository(), shelf.snapshots[count - 1]);
    if (!damage) break;
    warnings_.add({0, damage->what(), "It stays, and is not counted. Remove it by hand.",
                   ErrorId::kUnreadable, Blocker::Weight::kWarns});
    retention.newest = std::max(retention.newest.value_or(0), 1U);
  }
  return unwanted_among(shelf, count, retention);
}

Shelf Housekeeper::shelf_of(const Collection& collection, std::vector<Listing> snapshots) {
  const bool may_be_series = snapshots.empty() || !collection.series_in(snapshots).empty();
  return {collection, std::move(snapshots),
          may_be_series ? read_record(collection).record : SeriesRecord()};
}

std::vector<Shelf> Housekeeper::survey(Places& places, const Location& location,
                                       const std::vector<KeyValue>& labels) {
  const Collection all = places.collect(location);
  if (!all.name().empty()) return {shelf_of(all, list(all, labels))};

  // A server has its series side by side, and a directory or a bucket has each in a folder.
  std::map<std::string, std::vector<Listing>> by_series = {{"", {}}};
  std::set<std::string> names;
  for (Listing& one : list(all, labels)) {
    const std::string series = series_name_of(one.name);
    names.insert(one.name);
    by_series[series == one.name ? "" : series].push_back(std::move(one));
  }
  std::vector<Shelf> shelves;
  for (auto& [name, snapshots] : by_series) {
    const Collection collection(all.repository(), name);
    // A single snapshot in a series' directory must not push the series out.
    std::vector<Listing> members = collection.series_in(snapshots);
    if (!members.empty() && members.size() < snapshots.size()) {
      std::erase_if(snapshots, [&](const Listing& one) { return collection.number_of(one.name); });
      shelves.push_back({collection, std::exchange(snapshots, std::move(members))});
    }
    shelves.push_back(shelf_of(collection, std::move(snapshots)));
  }
  for (const std::string& name : all.repository()->folders()) {
    if (names.contains(name)) continue;
    const Collection folder = places.folder_in(location, name);
    try {
      if (!folder.may_be_series()) continue;
      shelves.push_back(shelf_of(folder, folder.series_in(list(folder, labels))));
    } catch (const Error& error) {
      if (error.id() != ErrorId::kNotPermitted && error.id() != ErrorId::kNoPrivileges) throw;
      warnings_.add(
          {0, error.what(), "That folder is left out.", error.id(), Blocker::Weight::kWarns});
    }
  }
  return shelves;
}

std::vector<Listing> Housekeeper::list(const Collection& collection,
                                       const std::vector<KeyValue>& labels) {
  std::vector<Listing> listed = collection.list();
  std::erase_if(listed, [&](const Listing& one) {
    if (!one.problem.empty()) {
      warnings_.add({0, one.problem, "It is left out. If it is damaged, remove its directory.",
                     ErrorId::kUnreadable, Blocker::Weight::kWarns});
      return true;
    }
    if (one.hides_labels && !labels.empty()) {
      warnings_.add({0, "some snapshots are left out, since their labels are encrypted",
                     "Give their key with --encrypt-key.", ErrorId::kKeyNeeded,
                     Blocker::Weight::kWarns});
    }
    return !std::ranges::all_of(labels, [&](const KeyValue& label) {
      return std::ranges::count(one.summary.labels, label) > 0;
    });
  });
  return listed;
}

void Housekeeper::remove(Repository& repository, const Listing& snapshot) const {
  const std::optional<Path> directory = repository.directory_of(snapshot.name);
  if (const std::optional<pid_t> user = directory ? user_of_(*directory) : std::nullopt) {
    throw Error(
        {{*user, fmt::format("{} is in use for process {}", directory->string(), *user),
          "Wait for the command that uses it, or resume or recover that job.", ErrorId::kInUse}});
  }
  try {
    repository.remove(snapshot.name, snapshot.summary.id);
  } catch (const Error& error) {
    const bool was_listed = !snapshot.summary.created.empty() || !snapshot.problem.empty();
    if (!was_listed || (error.id() != ErrorId::kNoSnapshot && error.id() != ErrorId::kDamaged))
      throw;
    const std::optional<Error> damage = damage_to(repository, snapshot);
    if (!damage) throw;
    throw Error(Outcome::kRefused, damage->what(),
                "ckpt cannot tell what it is, and so leaves it. Remove it by hand.",
                ErrorId::kUnreadable);
  }
}

Pruned Housekeeper::prune(Shelf shelf, const Retention& retention) {
  // A suspended or migrating job's state is no backup, and must not count as the newest.
  std::erase_if(shelf.snapshots, is_job_state);
  const std::vector<std::size_t> unwanted = choose_unwanted(shelf, retention);
  return remove_some(*shelf.collection.repository(), std::move(shelf.snapshots), unwanted,
                     retention.is_dry_run);
}

Pruned Housekeeper::remove_all(Repository& repository, std::vector<Listing> snapshots) {
  std::vector<std::size_t> all(snapshots.size());
  std::iota(all.begin(), all.end(), 0);
  return remove_some(repository, std::move(snapshots), all, false);
}

Pruned Housekeeper::remove_series(const Collection& series) {
  // Removing needs no key.
  const Writer remover = Writer::here(kUsualLeaseTerm, true);
  const Ledger ledger(series, remover, pipeline_.cancellation());
  const bool has_record = !read_record(series).version.empty();
  if (has_record) ledger.take();
  Pruned pruned = remove_all(*series.repository(), series.series_in(series.list()));
  ledger.release([&](SeriesRecord& record) {
    if (pruned.kept.empty()) record.writer.clear();
  });
  if (!pruned.kept.empty() && !pruned.failure) {
    pruned.failure = Error(Outcome::kUndone, "a part of the series " + series.address() + " stays",
                           "The warnings say why.", ErrorId::kInUse);
  }
  return pruned;
}

Pruned Housekeeper::remove_some(Repository& repository, std::vector<Listing> snapshots,
                                const std::vector<std::size_t>& unwanted, bool is_dry_run) {
  std::vector<std::optional<Error>> failures(unwanted.size());
  if (!is_dry_run) {
    pipeline_.for_each(unwanted.size(), [&](std::size_t i) {
      try {
        remove(repository, snapshots[unwanted[i]]);
      } catch (const Error& error) {
        if (error.id() == ErrorId::kNotPermitted || error.id() == ErrorId::kPeerUnreachable) throw;
        // Another command may have removed it.
        if (error.id() != ErrorId::kNoSnapshot ||
            !repository.listings_of(snapshots[unwanted[i]].name).empty())
          failures[i] = error;
      }
    });
    repository.sweep();
  }

  Pruned pruned;
  std::vector<bool> is_gone(snapshots.size());
  for (std::size_t i = 0; i < unwanted.size(); ++i) {
    const std::optional<Error>& error = failures[i];
    is_gone[unwanted[i]] = !error;
    if (!error) continue;
    warnings_.add({0, error->what(), error->remedy(), error->id(), Blocker::Weight::kWarns});
    if (!pruned.failure && error->id() != ErrorId::kInUse && error->id() != ErrorId::kReplaced &&
        error->id() != ErrorId::kUnreadable)
      pruned.failure = error;
  }
  for (std::size_t i = 0; i < snapshots.size(); ++i)
    (is_gone[i] ? pruned.removed : pruned.kept).push_back(std::move(snapshots[i]));
  return pruned;
}

}  // namespace ckpt
