#include "io/layout.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

namespace ckpt {
namespace {

constexpr const char* kStagingPrefix = ".ckpt-partial-";
constexpr std::size_t kIdDigits = 16;

}  // namespace

std::string pack_file_name(const std::string& id, const std::string& label) {
  return id + "-" + label + ".pack";
}

bool is_shared_pack_name(const std::string& name) {
  return name.find(kSharedLabel) == kIdDigits + 1;
}

bool is_data_file_name(const std::string& name, const std::string& id) {
  return name.find_first_not_of("0123456789abcdef") == kIdDigits && name.starts_with(id) &&
         (name.ends_with(".pack") || name.ends_with(".index"));
}

std::string id_of_data_file(const std::string& name) { return name.substr(0, kIdDigits); }

bool is_staging_name(const std::string& name) { return name.starts_with(kStagingPrefix); }

std::string id_of_staging(const std::string& name) {
  return name.substr(std::string_view(kStagingPrefix).size());
}

// NFS renames a file that is deleted while it is open.
bool is_lock_name(const std::string& name) { return name == kLockName || name.starts_with(".nfs"); }

bool is_ignorable_name(const std::string& name) {
  return name == "lost+found" || is_staging_name(name);
}

bool is_leftover(const Path& directory, const std::string& name) {
  // Publishing ends by moving the manifest out of the staging directory.
  return is_data_file_name(name) &&
         ::access((staging_path(directory, id_of_data_file(name)) / kManifestName).c_str(), F_OK) ==
             0 &&
         ::access((directory / kManifestName).c_str(), F_OK) != 0;
}

bool is_ours(const struct stat& status) {
  return (status.st_uid == 0 || status.st_uid == ::geteuid()) && (status.st_mode & 022U) == 0;
}

std::optional<Blocker> distrust_of(const Path& directory, const struct stat& status) {
  if (is_ours(status)) return std::nullopt;
  return Blocker{
      0,
      fmt::format("another user could write to a snapshot at {} (owner {}, mode {:o}), so it "
                  "could not be restored",
                  directory.string(), status.st_uid, status.st_mode & 07777U),
      "Choose a new directory, on a file system that keeps root's ownership and modes.",
      ErrorId::kUntrusted};
}

bool is_mount_point(const Path& directory) {
  struct statx self {};
  struct statx parent {};
  if (::statx(AT_FDCWD, directory.c_str(), 0, STATX_TYPE, &self) != 0 ||
      ::statx(AT_FDCWD, directory.parent_path().c_str(), 0, STATX_TYPE, &parent) != 0) {
    return false;
  }
  return (self.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0 ||
         self.stx_dev_major != parent.stx_dev_major || self.stx_dev_minor != parent.stx_dev_minor;
}

Path staging_path(const Path& directory, const std::string& id) {
  return (is_mount_point(directory) ? directory : directory.parent_path()) / (kStagingPrefix + id);
}

}  // namespace ckpt
