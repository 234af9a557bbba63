#include "core/job/preflight/places_in_use.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace ckpt {
namespace {

class Users {
 public:
  Users(const Context& context, const Snapshot& snapshot)
      : places_(context.places), journals_(context.journals.all()) {
    std::erase_if(journals_, [](const Journal& journal) { return !journal.is_in_force(); });
    if (snapshot.chunks.records && !snapshot.manifest.packs.empty())
      source_ = Path(snapshot.chunks.records->pack_name(0)).parent_path();
  }

  /// Why the directory must stay as it is, if it must. Another mount may give it another path.
  std::optional<std::string> reason_to_keep(const Path& directory) const {
    std::error_code missing;
    const auto is = [&](const Path& other) { return equivalent(directory, other, missing); };
    if (is(source_)) return "it is the snapshot that is being restored";
    if (is(state_directory())) return "it holds ckpt's journals";
    if (LockFile::is_held(server_lock_in(directory))) return "a server keeps its snapshots there";
    for (const Journal& journal : journals_) {
      // The name of a hidden directory ends with the ID of what is being written to it.
      if (is(journal.source) || std::ranges::any_of(journal.locations(), is) ||
          (!journal.id.empty() && directory.native().ends_with(journal.id)))
        return fmt::format("it may hold the only GPU state of process {}", journal.root);
    }
    const std::vector<Blocker> blockers = places_.resolve(directory).examine(true).blockers;
    const auto claim = std::ranges::find(blockers, ErrorId::kInUse, &Blocker::id);
    return claim != blockers.end() ? std::optional(claim->message) : std::nullopt;
  }

 private:
  Places& places_;
  std::vector<Journal> journals_;
  Path source_;
};

// Those that would be moved or changed, or lose an entry.
std::set<Path> directories_touched_by(const FileDifferences& differences) {
  std::set<Path> touched;
  for (const SavedFile* directory : differences.to_adjust) touched.insert(directory->path);
  for (const auto* files : {&differences.changed, &differences.appeared}) {
    for (const FoundFile& file : *files) {
      touched.insert(Path(file.path).parent_path());
      walk_tree(file.path, [&](const FoundFile& within) {
        if (S_ISDIR(within.status.st_mode)) touched.insert(within.path);
        return true;
      });
    }
  }
  return touched;
}

}  // namespace

std::vector<Blocker> places_in_the_way(const Context& context, const Snapshot& snapshot,
                                       const FileDifferences& differences) {
  const Users users(context, snapshot);
  std::vector<Blocker> blockers;
  for (const Path& directory : directories_touched_by(differences)) {
    const std::optional<std::string> reason = users.reason_to_keep(directory);
    if (!reason) continue;
    blockers.push_back(
        {0, fmt::format("--restore-files would disturb {}: {}", directory.string(), *reason),
         "Resume that job, or let that command end. Copy a snapshot to a place outside the saved "
         "paths, and restore it from there.",
         ErrorId::kInUse});
  }
  return blockers;
}

}  // namespace ckpt
