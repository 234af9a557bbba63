#pragma once

#include <sys/stat.h>

#include <string>

#include "core/base/error.h"
#include "core/base/file.h"

// The names of the files in and around a snapshot directory.
namespace ckpt {

inline constexpr const char* kManifestName = "manifest.json";
/// In a staging directory, while its snapshot replaces another in place.
inline constexpr const char* kPreviousManifestName = "previous.json";
/// In a staging directory, while a claim is being written.
inline constexpr const char* kClaimDraftName = "claim.new";
/// In a snapshot's directory, for a DirectoryLock.
inline constexpr const char* kLockName = ".ckpt-lock";

std::string pack_file_name(const std::string& id, const std::string& label);
bool is_shared_pack_name(const std::string& name);
inline constexpr const char* kSharedLabel = "shared-";

/// Whether `name` is a pack or an index, of snapshot `id` if one is given.
bool is_data_file_name(const std::string& name, const std::string& id = "");
/// The ID that the name of a pack or an index starts with.
std::string id_of_data_file(const std::string& name);
bool is_staging_name(const std::string& name);
/// The ID in such a name.
std::string id_of_staging(const std::string& name);
/// Whether it is the file of a DirectoryLock, or what is left of one for a moment.
bool is_lock_name(const std::string& name);
/// Entries that make a directory no less empty: lost+found, and our own staging directories.
bool is_ignorable_name(const std::string& name);

/// Whether `name` in `directory` is what a save that was cut short by a crash had moved there.
bool is_leftover(const Path& directory, const std::string& name);
/// Whether nobody but root and we can have written the file.
bool is_ours(const struct stat& status);
/// Why a snapshot in a directory with this `status` could not be restored, if it could not.
std::optional<Blocker> distrust_of(const Path& directory, const struct stat& status);

/// Whether `directory` is a directory that rename(2) cannot replace.
bool is_mount_point(const Path& directory);

/// The hidden directory in which snapshot `id` is built: beside `directory`, or, if that is a mount
/// point, inside it.
Path staging_path(const Path& directory, const std::string& id);

}  // namespace ckpt
