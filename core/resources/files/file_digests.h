#pragma once

#include <sys/stat.h>

#include <array>
#include <map>

#include "core/pipeline/pipeline.h"

namespace ckpt {

inline std::uint64_t nanoseconds_of(const timespec& time) {
  return static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 +
         static_cast<std::uint64_t>(time.tv_nsec);
}

/// What changes with every write to a file, from settled_at() and make_writes_show() on.
using FileIdentity = std::array<std::uint64_t, 5>;
FileIdentity identity_of(const struct stat& status);
/// From when on another write is sure to give the file another time.
std::uint64_t settled_at(const struct stat& status);

struct FileToRead {
  std::string path;
  UniqueFd fd;
};

/// The hash of the hashes of each file's pieces of kChunkBytesMax. Zero for one that cannot be
/// read.
std::vector<Hash> digests_of(Pipeline& pipeline, const std::vector<FileToRead>& files);

/// The digests of files that were read before, for as long as their inode, size and times last.
/// They are kept in $CKPT_CACHE_DIR, or /var/cache/ckpt, if that can be written to.
class FileDigests {
 public:
  static FileDigests of_this_host();

  /// Zero if it is unknown.
  Hash find(const FileIdentity& identity) const;
  Hash find(const struct stat& status) const { return find(identity_of(status)); }
  /// For the digest of something other than one file. `identity` must change whenever that does.
  void remember(const FileIdentity& identity, Hash digest) {
    store({{identity, known_[identity] = digest}});
  }
  /// Reads the files and returns their digests. It keeps those that stayed as they were, and
  /// whose times will tell of any write.
  std::vector<Hash> learn(Pipeline& pipeline, const std::vector<FileToRead>& files);

 private:
  struct Entry {
    FileIdentity identity{};
    Hash digest;
  };

  static std::vector<Entry> load();
  static void store(const std::vector<Entry>& more);

  std::map<FileIdentity, Hash> known_;
};

}  // namespace ckpt
