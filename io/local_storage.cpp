#include "io/local_storage.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <set>

#include "core/base/log.h"
#include "io/claim.h"
#include "io/directory_lock.h"
#include "io/directory_reader.h"
#include "io/layout.h"
#include "io/occupant.h"
#include "io/salvage.h"

namespace ckpt {
namespace {

bool is_present(const Path& path) { return lstat_of(path).st_mode != 0; }

std::optional<Blocker> conflict_at(const Path& directory, bool replace) {
  if (!is_present(directory)) return std::nullopt;
  const std::string name = directory.string();
  if (!S_ISDIR(stat_of(directory).st_mode)) {
    return Blocker{0, name + " exists and is not a directory", "Choose another destination.",
                   ErrorId::kDestinationTaken};
  }
  const Occupant occupant(directory);
  if (occupant.protection) return occupant.protection;
  if (occupant.foreign_entry) {
    return Blocker{0, fmt::format("{} is not empty: it holds {}", name, *occupant.foreign_entry),
                   "Choose an empty or new directory. --force replaces only a snapshot.",
                   ErrorId::kDestinationTaken};
  }
  if (occupant.has_snapshot && !replace) {
    return Blocker{0, name + " already holds a snapshot",
                   "Choose another destination, or add --force to replace it.",
                   ErrorId::kDestinationTaken};
  }
  return std::nullopt;
}

// Removes the packs and indexes that `is_selected` selects.
template <typename Predicate>
void remove_data_files(const Path& directory, Predicate is_selected) {
  for (const std::string& name : list_directory(directory)) {
    if (is_data_file_name(name) && is_selected(name)) ::unlink((directory / name).c_str());
  }
}

// Publishing in place leaves the files of the snapshot that lost, old or new, beside the winner.
void remove_files_of_loser(const Path& directory, const std::string& id) {
  // Another save may be replacing the snapshot, and its files are not ours to judge.
  const DirectoryLock lock(directory);
  const Path pinned = lock.pinned();
  const std::optional<Manifest> manifest = try_read_manifest(pinned);
  if (manifest && manifest->index.name.starts_with(id)) {
    std::set<std::string> used = {manifest->index.name};
    for (const PackInfo& pack : manifest->packs) used.insert(pack.name);
    remove_data_files(pinned, [&](const std::string& name) { return !used.contains(name); });
  } else if (manifest ||
             (::access((pinned / kManifestName).c_str(), F_OK) != 0 && errno == ENOENT)) {
    // Not if the manifest is merely unreadable: it may be ours.
    remove_data_files(pinned, [&](const std::string& name) { return name.starts_with(id); });
  }
}

// It may by now be the directory that the snapshot replaced, in which a user has just put a file.
void remove_staging(const Path& staging, const Path& directory, const std::string& id) {
  bool is_all_ours = true;
  for (const std::string& name : list_directory(staging)) {
    if (is_our_file_name(name)) continue;
    is_all_ours &= ::renameat2(AT_FDCWD, (staging / name).c_str(), AT_FDCWD,
                               (directory / name).c_str(), RENAME_NOREPLACE) == 0;
  }
  // The claim goes last, so that a sweep can finish this.
  is_all_ours ? remove_tree(staging, claim_file_name(id))
              : remove_data_files(staging, [](const std::string& /*name*/) { return true; });
}

}  // namespace

LocalStorage::LocalStorage(IoMode mode, Monitor& monitor, MutableBytes write_buffers)
    : io_(mode, monitor, write_buffers) {
  io_.check_mode();
}

DestinationFacts LocalStorage::examine(const Path& directory, bool replace) {
  DestinationFacts facts;
  if (const auto conflict = conflict_at(directory, replace)) facts.blockers.push_back(*conflict);
  if (const struct stat status = stat_of(directory); S_ISDIR(status.st_mode)) {
    facts.replaces_directory = !is_mount_point(directory);
    const auto distrust = facts.replaces_directory ? std::nullopt : distrust_of(directory, status);
    if (distrust) facts.blockers.push_back(*distrust);
  }

  Path folder = staging_path(directory, "").parent_path();
  while (!is_present(folder)) folder = folder.parent_path();
  struct statvfs space {};
  if (::faccessat(AT_FDCWD, (folder / ".").c_str(), W_OK | X_OK, AT_EACCESS) != 0 ||
      ::statvfs(folder.c_str(), &space) != 0) {
    facts.blockers.push_back(os_error("write to " + folder.string(), errno).as_blocker());
    return facts;
  }
  // A file system without limits, such as ramfs, reports no blocks at all.
  facts.free_bytes = space.f_blocks == 0 ? kStreamBytesMax : space.f_bavail * space.f_frsize;
  facts.in_memory = is_in_memory(folder);
  return facts;
}

std::unique_ptr<DirectoryWriter> LocalStorage::create(const Path& directory, const std::string& id,
                                                      bool replace,
                                                      const std::vector<ProcessId>& dependants) {
  sweep_beside(directory);
  return std::make_unique<DirectoryWriter>(io_, directory, id, replace, dependants);
}

void LocalStorage::sweep_beside(const Path& directory) noexcept {
  const Path folder = staging_path(directory, "").parent_path();
  for (const std::string& name : list_directory(folder)) {
    if (!is_staging_name(name)) continue;
    if (const std::optional<Path> abandoned = abandoned_directory(folder / name)) {
      clean_up(folder == directory ? directory : *abandoned, id_of_staging(name));
    } else {
      remove_if_void(folder / name);
    }
  }
}

void LocalStorage::clean_up(const Path& directory, const std::string& id) noexcept {
  if (const Path staging = staging_path(directory, id); is_present(staging)) {
    // If this fails, the next save there removes them.
    log::if_fails(log::note, [&] { remove_files_of_loser(directory, id); });
    remove_staging(staging, directory, id);
  }
  ::unlink((directory / claim_file_name(id)).c_str());
}

void LocalStorage::remove(const Path& directory, const std::string& id) noexcept {
  const std::optional<Manifest> manifest = try_read_manifest(directory);
  if (manifest && manifest->index.name.starts_with(id))
    ::unlink((directory / kManifestName).c_str());
  bool was_here = false;
  remove_data_files(directory, [&](const std::string& name) {
    was_here = was_here || name.starts_with(id);
    return name.starts_with(id);
  });
  if (!was_here) return;
  ::unlink((directory / kLockName).c_str());  // of a command that was killed
  ::rmdir(directory.c_str());
}

Snapshot LocalStorage::open(const Path& directory, Trust trust) {
  return open_directory(io_, directory, trust);
}

CheckedParts LocalStorage::check_parent(Pipeline& pipeline, const Path& directory,
                                        const Notary* notary) {
  return ParentChunks(io_, {directory}).check(pipeline, io_, notary);
}

Path LocalStorage::rescue_path(const Path& directory, const std::string& id) {
  return staging_path(directory, id) / pack_file_name(id, "rescue-" + random_id());
}

std::unique_ptr<RecordSink> LocalStorage::open_rescue(std::vector<RescueFile> files) {
  return make_rescue_sink(std::move(files));
}

StoredChunks LocalStorage::salvage(const std::vector<Path>& directories, const std::string& id,
                                   const std::vector<Path>& files, const OpenRecord& open) {
  std::vector<PackFile> packs;
  for (const Path& directory : directories) {
    for (const Path& folder : {staging_path(directory, id), directory}) {
      for (const std::string& name : list_directory(folder)) {
        if (!is_data_file_name(name, id) || !name.ends_with(".pack")) continue;
        // Others may be able to put files beside a snapshot.
        UniqueFd fd = open_file(folder / name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
        const struct stat status = stat_of(fd.get());
        if (!S_ISREG(status.st_mode) || !is_ours(status)) continue;
        packs.push_back(PackIo::adopt(folder / name, std::move(fd)));
      }
    }
  }
  for (const Path& file : files) packs.push_back(PackIo::adopt(file, open_file(file, O_RDONLY)));
  return scan_packs(io_, std::move(packs), open);
}

}  // namespace ckpt
