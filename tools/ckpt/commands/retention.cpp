// `list`, `delete` and `prune`.

#include "core/job/verbs/retention.h"

#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "tools/ckpt/command.h"
#include "tools/ckpt/interrupts.h"

namespace ckpt {
namespace {

Collection collection_at(const Services& services, const Location& location) {
  std::error_code missing;
  if (location.kind == Location::Kind::kDirectory &&
      !std::filesystem::is_directory(location.directory, missing) &&
      missing != std::errc::permission_denied) {
    throw Error(Outcome::kRefused, location.directory.string() + " is not a directory",
                "Check the path.", ErrorId::kBadPath);
  }
  return services.places.collect(location);
}

std::vector<Listing> with_addresses(std::vector<Listing> snapshots, const Repository& repository) {
  for (Listing& snapshot : snapshots) snapshot.name = repository.address_of(snapshot.name);
  return snapshots;
}

void run_list(const Services& services, const Arguments& arguments, Result& result) {
  const Collection collection = collection_at(services, *arguments.from);
  result.snapshots = with_addresses(housekeeper_for(services).list(collection, arguments.labels),
                                    *collection.repository());
  constexpr const char* kRow = "{:<20}  {:>10}  {:>10}  {}\n";
  result.text = fmt::format(kRow, "CREATED", "SIZE", "STORED", "LOCATION AND LABELS");
  for (const Listing& snapshot : *result.snapshots) {
    const Summary& summary = snapshot.summary;
    std::vector<std::string> words = {snapshot.name};
    for (const KeyValue& label : summary.labels) words.push_back(label.key + "=" + label.value);
    result.text += fmt::format(kRow, printable(summary.created), format_size(summary.raw_bytes),
                               format_size(summary.stored_bytes), join_words(words));
  }
  result.text_is_commentary = false;
}

void refuse_series(const Services& services, const Location& location) {
  const Collection collection = services.places.collect(location);
  if (collection.series_in(collection.list()).empty()) return;
  throw Error(Outcome::kRefused, location.address() + " is a series, and not a snapshot",
              "Name one of its snapshots, or remove them all with `ckpt prune --keep 0`.",
              ErrorId::kNoSnapshot);
}

void run_delete(const Services& services, const Arguments& arguments, Result& result) {
  const auto [repository, name] = services.places.resolve(*arguments.from);
  Listing snapshot{name};
  for (const Listing& listed : repository->list(snapshot.name)) {
    if (listed.name == snapshot.name) snapshot = listed;
  }
  try {
    housekeeper_for(services).remove(*repository, snapshot);
  } catch (const Error& error) {
    if (error.id() == ErrorId::kNoSnapshot) refuse_series(services, *arguments.from);
    throw;
  }
  result.removed = with_addresses({snapshot}, *repository);
  result.text = fmt::format("Deleted {}\n", printable(repository->address_of(name)));
}

void run_prune(const Services& services, const Arguments& arguments, Result& result) {
  interrupt_on(std::array{SIGINT, SIGTERM});
  const Collection collection = collection_at(services, *arguments.from);
  Repository& repository = *collection.repository();
  if (!arguments.keep && !arguments.keep_within)
    log::note("without --keep or --keep-within, every snapshot stays");
  Housekeeper housekeeper = housekeeper_for(services);
  Pruned pruned = housekeeper.prune(repository, housekeeper.list(collection, arguments.labels),
                                    {arguments.keep, arguments.keep_within, arguments.dry_run});
  result.snapshots = with_addresses(std::move(pruned.kept), repository);
  result.removed = with_addresses(std::move(pruned.removed), repository);
  for (const Listing& snapshot : *result.removed)
    result.text += fmt::format("{} {}\n", arguments.dry_run ? "Would remove" : "Removed",
                               printable(snapshot.name));
  result.text += fmt::format("Kept {}\n", result.snapshots->size());
  result.text_is_commentary = !arguments.dry_run;
  if (pruned.failure) throw pruned.failure->as(Outcome::kUndone);
}

constexpr Parameter kLocation = {"LOCATION", &Arguments::from,
                                 "A directory, a series, a server or a bucket",
                                 Parameter::Need::kRequired};
constexpr Parameter kLabel = {"--label", &Arguments::labels,
                              "Only snapshots with this label; repeatable"};

}  // namespace

Command list_command() {
  return {"list",
          "List snapshots, oldest first",
          "ckpt list /nvme/snapshots --label model=llama",
          Command::Kind::kLooks,
          {kLocation, kLabel},
          run_list};
}

Command delete_command() {
  return {"delete",
          "Remove one snapshot",
          "ckpt delete /nvme/snap",
          Command::Kind::kLooks,
          {{"SNAPSHOT", &Arguments::from, "The snapshot", Parameter::Need::kRequired}},
          run_delete};
}

Command prune_command() {
  return {"prune",
          "Remove old snapshots, and what dead commands have left",
          "ckpt prune /nvme/snapshots --keep 3 --keep-within 7d",
          Command::Kind::kLooks,
          {kLocation,
           kLabel,
           {"--keep", &Arguments::keep, "Keep this many of the newest"},
           {"--keep-within", &Arguments::keep_within, "Keep all that are younger than this"},
           {"--dry-run", &Arguments::dry_run, "Only say what would be removed"}},
          run_prune};
}

}  // namespace ckpt
