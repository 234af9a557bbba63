#include "core/store/retention.h"

#include <fmt/chrono.h>

#include <algorithm>

#include "core/pipeline/pipeline.h"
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

// The indices of those among the first `count` snapshots that neither rule keeps.
std::vector<std::size_t> unwanted_among(const std::vector<Listing>& snapshots, std::size_t count,
                                        const Retention& retention) {
  const auto within =
      std::chrono::ceil<std::chrono::seconds>(retention.within.value_or(Duration(0)));
  const std::string since =
      fmt::format("{:%FT%TZ}", fmt::gmtime(std::time(nullptr) - within.count()));
  std::vector<std::size_t> unwanted;
  for (std::size_t i = 0; i < count && (retention.newest || retention.within); ++i) {
    const bool is_recent = retention.within && snapshots[i].summary.created >= since;
    if (!is_recent && count - i > retention.newest.value_or(0)) unwanted.push_back(i);
  }
  return unwanted;
}

}  // namespace

// Damaged snapshots must not push out the last one that opens.
std::vector<std::size_t> Housekeeper::choose_unwanted(Repository& repository,
                                                      const std::vector<Listing>& snapshots,
                                                      Retention retention) {
  std::size_t count = snapshots.size();
  std::vector<std::size_t> unwanted = unwanted_among(snapshots, count, retention);
  if (unwanted.empty() || unwanted.size() == count) return unwanted;
  for (; count > 0; --count) {
    const std::optional<Error> damage = damage_to(repository, snapshots[count - 1]);
    if (!damage) break;
    warnings_.add({0, damage->what(), "It stays, and is not counted. Remove it by hand.",
                   ErrorId::kUnreadable, Blocker::Weight::kWarns});
    retention.newest = std::max(retention.newest.value_or(0), 1U);
  }
  return unwanted_among(snapshots, count, retention);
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

Pruned Housekeeper::prune(Repository& repository, std::vector<Listing> snapshots,
                          const Retention& retention) {
  // A suspended or migrating job's state is no backup, and must not count as the newest.
  std::erase_if(snapshots, is_job_state);
  const std::vector<std::size_t> unwanted = choose_unwanted(repository, snapshots, retention);

  std::vector<std::optional<Error>> failures(unwanted.size());
  if (!retention.is_dry_run) {
    pipeline_.for_each(unwanted.size(), [&](std::size_t i) {
      try {
        remove(repository, snapshots[unwanted[i]]);
      } catch (const Error& error) {
        if (error.id() == ErrorId::kNotPermitted || error.id() == ErrorId::kPeerUnreachable) throw;
        // Another command may have removed it.
        if (error.id() != ErrorId::kNoSnapshot ||
            !repository.list(snapshots[unwanted[i]].name).empty())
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
