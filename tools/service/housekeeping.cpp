#include "tools/service/housekeeping.h"

#include <algorithm>
#include <csignal>

#include "core/base/log.h"
#include "core/job/verbs/retention.h"
#include "core/store/parts.h"
#include "tools/service/interrupts.h"

namespace ckpt::service {
namespace {

std::vector<Shelf> shelves_at(const Wiring& wiring, const Location& location,
                              const std::vector<KeyValue>& labels) {
  std::error_code missing;
  if (location.kind == Location::Kind::kDirectory &&
      !std::filesystem::is_directory(location.directory, missing) &&
      missing != std::errc::permission_denied) {
    throw Error(Outcome::kRefused, location.directory.string() + " is not a directory",
                "Check the path.", ErrorId::kBadPath);
  }
  return housekeeper_for(wiring).survey(wiring.places, location, labels);
}

void add_by_address(std::optional<std::vector<Listing>>& all, std::vector<Listing> snapshots,
                    const Repository& repository) {
  if (!all) all.emplace();
  for (Listing& snapshot : snapshots) {
    snapshot.name = repository.address_of(snapshot.name);
    all->push_back(std::move(snapshot));
  }
}

void note_removal(const Wiring& wiring, Pruned pruned, const Repository& repository) {
  add_by_address(wiring.result.removed, std::move(pruned.removed), repository);
  if (pruned.failure) throw pruned.failure->as(Outcome::kUndone);
}

// Where the other nodes of a job keep their parts of `series`.
std::vector<Collection> places_of_parts(const Wiring& wiring, const Location& series) {
  std::vector<Collection> places;
  for (const unsigned rank : ranks_with_parts(wiring.places.collect(series)))
    places.push_back(wiring.places.collect(place_of_parts(series, rank)));
  return places;
}

// Of a job on several nodes, once some of the snapshots at `location` have gone. A part that is
// newer than all that are left may be about to get its snapshot, unless `is_series_gone`.
void remove_parts(const Wiring& wiring, const Location& location, bool is_series_gone) {
  const std::vector<Collection> places = places_of_parts(wiring, location);
  if (places.empty()) return;
  const Collection series = wiring.places.collect(location);
  const std::vector<std::uint64_t> left = series.numbers_in(series.list());
  const std::uint64_t end = is_series_gone ? kAllParts : left.empty() ? 0 : left.back();
  Housekeeper housekeeper = housekeeper_for(wiring);
  for (const Collection& parts : places)
    note_removal(wiring, remove_unused_parts(housekeeper, left, parts, end), *parts.repository());
}

Location location_of(const Collection& series) { return parse_location(series.address()).value(); }

void delete_one(const Wiring& wiring, const Location& location) {
  const SnapshotRef whole = wiring.places.resolve(location);
  const std::vector<Listing> listed = whole.listings();
  const Listing snapshot = listed.empty() ? Listing{whole.name} : listed[0];
  // Now, and with their IDs, since the next save may take that number as soon as it is free.
  std::vector<std::pair<Collection, std::vector<Listing>>> parts;
  if (const std::optional<Location> series = series_of(whole.address());
      series && !listed.empty()) {
    for (const Collection& place : places_of_parts(wiring, *series))
      parts.emplace_back(place, place.member(number_in_series(whole.name)).listings());
  }
  Housekeeper housekeeper = housekeeper_for(wiring);
  housekeeper.remove(*whole.repository, snapshot);
  add_by_address(wiring.result.removed, {snapshot}, *whole.repository);
  for (const auto& [place, part] : parts)
    note_removal(wiring, housekeeper.remove_all(*place.repository(), part), *place.repository());
}

void delete_series(const Wiring& wiring, const Collection& series) {
  note_removal(wiring, housekeeper_for(wiring).remove_series(series), *series.repository());
  remove_parts(wiring, location_of(series), true);
}

// One series that has a writer keeps no other from going.
void delete_every_series(const Wiring& wiring, const Location& location) {
  wiring.result.removed.emplace();
  std::optional<Error> failure;
  for (const Shelf& shelf : shelves_at(wiring, location, {})) {
    try {
      if (shelf.has_series() && !is_place_of_parts(shelf.collection.address()))
        delete_series(wiring, shelf.collection);
    } catch (const Error& error) {
      if (error.id() != ErrorId::kInUse) throw;
      if (failure) log::warning(failure->what(), failure->remedy());
      failure = error;
    }
  }
  if (failure) throw wiring.result.removed->empty() ? *failure : failure->as(Outcome::kUndone);
}

}  // namespace

void list_snapshots(const Wiring& wiring, const List& verb) {
  std::vector<Shelf> shelves = shelves_at(wiring, verb.from, verb.labels);
  std::vector<SeriesReport>& series = wiring.result.series.emplace();
  for (Shelf& shelf : shelves) {
    if (shelf.has_series() && !is_place_of_parts(shelf.collection.address()) &&
        (verb.labels.empty() || !shelf.snapshots.empty()))
      series.push_back(shelf.report());
    add_by_address(wiring.result.snapshots, std::move(shelf.snapshots),
                   *shelf.collection.repository());
  }
}

void delete_snapshots(const Wiring& wiring, const Delete& verb) {
  if (verb.is_recursive) return delete_every_series(wiring, verb.from);
  try {
    delete_one(wiring, verb.from);
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNoSnapshot) throw;
    const Collection collection = wiring.places.collect(verb.from);
    if (collection.may_be_series()) return delete_series(wiring, collection);
    if (std::ranges::none_of(housekeeper_for(wiring).survey(wiring.places, verb.from, {}),
                             &Shelf::has_series))
      throw;
    throw Error(Outcome::kRefused, verb.from.address() + " is a folder of series",
                "Name one of them, or remove them all with --recursive.", ErrorId::kNoSnapshot);
  }
}

void prune_snapshots(const Wiring& wiring, const Prune& verb) {
  interrupt_on(std::array{SIGINT, SIGTERM});
  std::vector<Shelf> shelves = shelves_at(wiring, verb.from, verb.labels);
  if (!verb.retention.newest && !verb.retention.within)
    log::note("without --keep or --keep-within, every snapshot stays");
  std::optional<Error> failure;
  const std::shared_ptr<Repository> named = shelves.at(0).collection.repository();
  for (Shelf& shelf : shelves) {
    // Parts go with their snapshots.
    if (is_place_of_parts(shelf.collection.address())) continue;
    const std::optional<Location> series = shelf.has_series() && !verb.retention.is_dry_run
                                               ? std::optional(location_of(shelf.collection))
                                               : std::nullopt;
    const std::shared_ptr<Repository> repository = shelf.collection.repository();
    // Only a command that names a series empties it.
    Retention retention = verb.retention;
    if (repository != named && retention.newest == 0U) retention.newest = 1;
    Pruned pruned = housekeeper_for(wiring).prune(std::move(shelf), retention);
    add_by_address(wiring.result.snapshots, std::move(pruned.kept), *repository);
    add_by_address(wiring.result.removed, std::move(pruned.removed), *repository);
    if (!failure) failure = pruned.failure;
    if (series) remove_parts(wiring, *series, false);
  }
  if (failure) throw failure->as(Outcome::kUndone);
}

}  // namespace ckpt::service
