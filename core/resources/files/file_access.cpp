#include "core/resources/files/file_access.h"

#include <endian.h>
#include <fmt/core.h>
#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>

#include "core/base/error.h"
#include "core/base/log.h"

namespace ckpt {
namespace {

constexpr std::string_view kNfsAcl = "system.nfs4_acl";

// The others are a file system's own records, or signatures with a key of the host's.
bool belongs_to_the_file(std::string_view name) {
  return name.starts_with("user.") || name.starts_with("system.posix_acl_") || name == kNfsAcl ||
         (name.starts_with("security.") && name != "security.ima" && name != "security.evm");
}

// NFS shows an ACL for every file. It is a count, and then for each entry three words, and a name
// with its length.
bool only_repeats_the_mode(std::string_view acl) {
  constexpr std::size_t kWord = 4;
  for (std::size_t at = kWord; at + 4 * kWord <= acl.size();) {
    const std::size_t length = be32toh(load<std::uint32_t>(text_bytes(acl.substr(at + 3 * kWord))));
    const std::string_view who = acl.substr(at + 4 * kWord, length);
    if (who != "OWNER@" && who != "GROUP@" && who != "EVERYONE@") return false;
    at += 4 * kWord + round_up(length, kWord);
  }
  return true;
}

// `list` and `get` are listxattr(2) and getxattr(2) for one file.
template <typename List, typename Get>
Attributes read_attributes(List list, Get get, const std::string& what) {
  thread_local std::string buffer(std::max(XATTR_LIST_MAX, XATTR_SIZE_MAX), '\0');
  const auto text_of_size = [&](ssize_t size) -> std::optional<std::string> {
    if (size >= 0) return buffer.substr(0, static_cast<std::size_t>(size));
    if (errno == ENOTSUP || errno == ENODATA || errno == ENOENT) return std::nullopt;
    throw os_error("read the extended attributes of " + what, errno);
  };
  // Most files have none, and the kernel allocates as much as it is offered.
  if (list(nullptr, 0) == 0) return {};
  const std::string names = text_of_size(list(buffer.data(), buffer.size())).value_or("");
  Attributes found;
  for (const std::string_view name : split(names, std::string_view("\0", 1))) {
    if (!belongs_to_the_file(name)) continue;
    auto value = text_of_size(get(std::string(name).c_str(), buffer.data(), buffer.size()));
    if (value && !(name == kNfsAcl && only_repeats_the_mode(*value)))
      found.push_back({std::string(name), std::move(*value)});
  }
  std::ranges::sort(found);
  return found;
}

Attributes attributes_of(int fd, const std::string& what) {
  return read_attributes(std::bind_front(::flistxattr, fd), std::bind_front(::fgetxattr, fd), what);
}

Attributes without_labels(Attributes attributes) {
  std::erase_if(attributes, is_security_label);
  return attributes;
}

void set_attributes(int fd, const Attributes& wanted, const std::string& what) {
  const Attributes present = attributes_of(fd, what);
  for (const KeyValue& attribute : without_labels(present)) {
    // NFS cannot be without an ACL. Its server fits an inherited one to the mode.
    if (attribute.key != kNfsAcl &&
        std::ranges::count(wanted, attribute.key, &KeyValue::key) == 0 &&
        ::fremovexattr(fd, attribute.key.c_str()) != 0)
      throw os_error(fmt::format("remove {} from {}", attribute.key, what), errno);
  }
  for (const KeyValue& attribute : wanted) {
    const auto& [name, value] = attribute;
    if (std::ranges::count(present, attribute) > 0 ||
        ::fsetxattr(fd, name.c_str(), value.data(), value.size(), 0) == 0)
      continue;
    if (errno != ENOTSUP) throw os_error(fmt::format("set {} of {}", name, what), errno);
    // Such a file system gives all its files one label.
    if (is_security_label(attribute)) continue;
    // These guard nothing, and are not worth a job.
    if (name.starts_with("user.")) {
      log::note(fmt::format("some files lose the attribute {}, which their file system cannot keep",
                            name));
      continue;
    }
    throw Error(
        Outcome::kRefused,
        fmt::format("{} had the attribute {}, which its file system cannot keep", what, name),
        "Mount a file system there that can, as the original's could.", ErrorId::kBadPath);
  }
}

}  // namespace

bool is_security_label(const KeyValue& attribute) {
  return attribute.key == "security.selinux" || attribute.key.starts_with("security.SMACK64");
}

bool Access::is_met_by(const Access& found) const {
  return mode == found.mode && uid == found.uid && gid == found.gid &&
         (!attributes ||
          without_labels(*attributes) == without_labels(found.attributes.value_or(Attributes())));
}

Attributes attributes_at(const Path& path, const std::string& what) {
  return read_attributes(std::bind_front(::llistxattr, path.c_str()),
                         std::bind_front(::lgetxattr, path.c_str()), what);
}

Access access_of(const struct stat& status, Attributes attributes) {
  return {status.st_mode, status.st_uid, status.st_gid, std::move(attributes)};
}

Access access_of(int fd, const std::string& what) {
  const struct stat status = stat_of(fd, what);
  return access_of(status, attributes_of(fd, what));
}

Access access_of(const SavedFile& file, const Manifest& manifest) {
  Access access{file.mode, file.uid, file.gid};
  if (file.attribute_set > 0) access.attributes = manifest.attribute_sets[file.attribute_set - 1];
  return access;
}

Access access_of(const SharedFile& file) {
  Access access{S_IFREG | file.mode, file.uid, file.gid};
  if (file.knows_attributes) access.attributes = file.attributes;
  return access;
}

// The owner first, since that clears the setuid bit and the capabilities. The mode last, since it
// would give effect to an inherited ACL.
void set_access(int fd, const Access& access, const std::string& what) {
  if (::fchown(fd, access.uid, access.gid) != 0) throw os_error("set the owner of " + what, errno);
  if (access.attributes) set_attributes(fd, *access.attributes, what);
  if (::fchmod(fd, access.mode & 07777U) != 0) throw os_error("set the mode of " + what, errno);
}

std::uint32_t AttributeSets::number_of(const Attributes& attributes) {
  const auto [entry, is_new] = numbers_.try_emplace(attributes, sets_.size() + 1);
  if (is_new) sets_.push_back(attributes);
  return entry->second;
}

void note_directory(Manifest& manifest, const std::string& path, int fd) {
  if (access_of_directory(manifest, path)) return;
  const Access access = access_of(fd, path);
  manifest.directories.push_back(
      {.path = path,
       .mode = access.mode,
       .uid = access.uid,
       .gid = access.gid,
       .attribute_set = AttributeSets(manifest).number_of(*access.attributes)});
}

std::optional<Access> access_of_directory(const Manifest& manifest, const std::string& path) {
  const auto found = std::ranges::find(manifest.directories, path, &SavedFile::path);
  if (found == manifest.directories.end()) return std::nullopt;
  return access_of(*found, manifest);
}

}  // namespace ckpt
