#pragma once

#include <sys/stat.h>

#include <map>

#include "core/base/file.h"
#include "core/format/manifest.h"

// Who may do what with a file. With an ACL, the group's bits in its mode are only a limit on the
// ACL's entries, so the mode must never be put back without it.
namespace ckpt {

struct Access {
  std::uint32_t mode = 0;  ///< With its type.
  std::uint32_t uid = 0;
  std::uint32_t gid = 0;
  std::optional<Attributes> attributes;  ///< Nothing if the snapshot does not know them.

  /// Whether a file with `found` is as this asks. Security labels are the host's to choose.
  bool is_met_by(const Access& found) const;
};

/// Those that belong to the file, and not to its file system or host. It follows no link at the end
/// of `path`. None if it is gone. Errors name it as `what`.
Attributes attributes_at(const Path& path, const std::string& what);

Access access_of(const struct stat& status, Attributes attributes);
Access access_of(int fd, const std::string& what);
Access access_of(const SavedFile& file, const Manifest& manifest);
Access access_of(const SharedFile& file);

/// Also removes the attributes that `access` lacks, such as an inherited ACL. Call it after the
/// last write, which would clear the file's capabilities.
void set_access(int fd, const Access& access, const std::string& what);

bool is_security_label(const KeyValue& attribute);

/// Adds to a manifest's `attribute_sets`, which nothing else may change while it lives.
class AttributeSets {
 public:
  explicit AttributeSets(Manifest& manifest) : sets_(manifest.attribute_sets) {}
  /// For SavedFile::attribute_set.
  std::uint32_t number_of(const Attributes& attributes);

 private:
  std::vector<Attributes>& sets_;
  std::map<Attributes, std::uint32_t> numbers_;
};

/// Adds `path`, which is open as `fd`, to the manifest's `directories`, unless it is there.
void note_directory(Manifest& manifest, const std::string& path, int fd);
/// Nothing unless it is among them.
std::optional<Access> access_of_directory(const Manifest& manifest, const std::string& path);

}  // namespace ckpt
