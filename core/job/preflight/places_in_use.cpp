#include "core/job/preflight/places_in_use.h"

#include <fmt/core.h>

#include "core/os/lock_file.h"

namespace ckpt {
namespace {

std::optional<std::string> reason_to_keep(const Context& context, const Snapshot& snapshot,
                                          const std::vector<Journal>& journals,
                                          const Path& directory) {
  // Another mount may give it another path.
  const auto is = [&](const Path& other) { return is_same_file(directory, other); };
  if (snapshot.chunks.records && !snapshot.manifest.packs.empty() &&
      is(Path(snapshot.chunks.records->pack_name(0)).parent_path()))
    return "it is the snapshot that is being restored";
  if (is(state_directory())) return "it holds ckpt's journals";
  if (LockFile::is_held(server_lock_in(directory))) return "a server keeps its snapshots there";
  for (const Journal& journal : journals) {
    // The name of a hidden directory ends with the ID of what is being written to it.
    const bool names_it = is(journal.source) || std::ranges::any_of(journal.locations(), is) ||
                          (!journal.id.empty() && directory.native().ends_with(journal.id));
    if (names_it && journal.is_in_force())
      return fmt::format("it may hold the only GPU state of process {}", journal.root);
  }
  const std::vector<Blocker> blockers = context.places.resolve(directory).examine(true).blockers;
  const auto claim = std::ranges::find(blockers, ErrorId::kInUse, &Blocker::id);
  return claim != blockers.end() ? std::optional(claim->message) : std::nullopt;
}

}  // namespace

std::map<Path, std::string> reasons_to_keep(const Context& context, const Snapshot& snapshot,
                                            const std::set<Path>& directories) {
  const std::vector<Journal> journals = context.journals.all();
  std::map<Path, std::string> reasons;
  for (const Path& directory : directories) {
    if (const auto reason = reason_to_keep(context, snapshot, journals, directory))
      reasons[directory] = *reason;
  }
  return reasons;
}

}  // namespace ckpt
