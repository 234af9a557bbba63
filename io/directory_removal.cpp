#include "io/directory_removal.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "io/claim.h"
#include "io/directory_lock.h"
#include "io/directory_reader.h"
#include "io/layout.h"
#include "io/occupant.h"

namespace ckpt {
namespace {

constexpr const char* kRemovalMark = "removed-";

Error replaced(const Path& directory) {
  return {Outcome::kUndone, directory.string() + " was replaced while it was being removed",
          "Run the command again.", ErrorId::kReplaced};
}

// A disk without room for the lock is one from which snapshots must be removed. No save can publish
// there meanwhile.
std::optional<DirectoryLock> lock_for_removal(const Path& directory) {
  try {
    return DirectoryLock(directory);
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNoSpace) throw;
    return std::nullopt;
  }
}

// The files of another ID may be all that an interrupted save has left of a job.
void refuse_foreign_files(const Path& directory, const std::string& id) {
  for (const std::string& name : list_directory(directory)) {
    if (is_lock_name(name) || (is_ignorable_name(name) && is_mount_point(directory))) continue;
    if ((name == kManifestName || is_data_file_name(name, id) || is_claim_file_name(name)) &&
        S_ISREG(stat_of(directory / name).st_mode))
      continue;
    throw Error(
        Outcome::kRefused,
        fmt::format("{} holds {}, which is not part of the snapshot", directory.string(), name),
        "Move that away first.", ErrorId::kDestinationTaken);
  }
}

void delete_data_files(const Path& directory, const std::string& id) {
  for (const std::string& name : list_directory(directory)) {
    const Path path = directory / name;
    if ((is_data_file_name(name, id) || is_claim_file_name(name)) && ::unlink(path.c_str()) != 0 &&
        errno != ENOENT)
      throw os_error("remove " + path.string(), errno);
  }
}

// Not remove_tree(), which would take along a file that someone has just put there.
void delete_staging_directory(const Path& staging) {
  ::unlink((staging / kManifestName).c_str());
  ::rmdir(staging.c_str());
}

// With the manifest in their staging directory, the other files count as leftovers.
void remove_in_place(const Path& directory, const std::string& id) {
  const Path staging = staging_path(directory, id);
  make_private_directory(staging);
  if (::rename((directory / kManifestName).c_str(), (staging / kManifestName).c_str()) != 0)
    throw os_error("remove " + directory.string(), errno);
  sync_directory(staging);
  sync_directory(directory);
  delete_data_files(directory, id);
  delete_staging_directory(staging);
}

void remove_by_rename(const Path& directory, const Manifest& manifest, const std::string& id,
                      std::optional<DirectoryLock>& lock) {
  const Path staging = staging_path(directory, kRemovalMark + random_id());
  if (::rename(directory.c_str(), staging.c_str()) != 0)
    throw os_error("remove " + directory.string(), errno);
  // On a full disk this holds no lock, so a save may just have replaced the snapshot.
  if (try_read_manifest(staging) != manifest) {
    if (::rename(staging.c_str(), directory.c_str()) != 0)
      throw os_error(fmt::format("move {} back to {}", staging.string(), directory.string()),
                     errno);
    throw replaced(directory);
  }
  sync_directory(staging.parent_path());
  lock.reset();
  delete_data_files(staging, id);
  delete_staging_directory(staging);
}

}  // namespace

Error nothing_to_remove(const Path& directory) {
  return {Outcome::kRefused, fmt::format("there is no snapshot at {}", directory.string()),
          "Check the name. A link, or a snapshot whose manifest is damaged, is removed by hand.",
          ErrorId::kNoSnapshot};
}

void finish_removals_in(const Path& directory) {
  for (const std::string& name : list_directory(directory)) {
    if (!is_staging_name(name) || !id_of_staging(name).starts_with(kRemovalMark)) continue;
    const struct stat status = lstat_of(directory / name);
    if (!S_ISDIR(status.st_mode) || !is_ours(status)) continue;
    // A removal that has yet to see what it has renamed has this.
    lock_for_removal(directory / name);
    delete_data_files(directory / name, "");
    delete_staging_directory(directory / name);
  }
}

void remove_snapshot_directory(const Path& directory, const std::string& wanted_id) {
  // Not for what is no snapshot, which is not ours to put a file in.
  if (!try_read_manifest(directory)) throw nothing_to_remove(directory);
  std::optional<DirectoryLock> lock = lock_for_removal(directory);
  const std::optional<Manifest> manifest = try_read_manifest(directory);
  if (!manifest || !is_data_file_name(manifest->index.name)) throw nothing_to_remove(directory);
  if (!wanted_id.empty() && manifest->id != wanted_id) throw replaced(directory);
  if (manifest->kind == SnapshotKind::kGpuState) {
    throw Error(Outcome::kRefused, directory.string() + " holds the GPU state of a suspended job",
                "`ckpt resume` removes it. If the job has ended, remove it by hand.",
                ErrorId::kInUse);
  }
  if (const auto protection = Occupant(directory).protection) throw Error({*protection});
  const std::string id = id_of_data_file(manifest->index.name);
  refuse_foreign_files(directory, id);
  if (is_mount_point(directory)) {
    remove_in_place(directory, id);
  } else {
    remove_by_rename(directory, *manifest, id, lock);
  }
}

}  // namespace ckpt
