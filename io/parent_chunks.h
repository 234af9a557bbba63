#pragma once

#include <sys/stat.h>

#include <optional>

#include "core/store/repository.h"
#include "io/pack_io.h"

namespace ckpt {

/// The chunks of some existing snapshots, by content. It holds none of their files open.
class ParentChunks {
 public:
  ParentChunks() = default;
  /// See DirectoryWriter::share_with.
  ParentChunks(PackIo& io, const std::vector<Path>& parents);

  /// Its `pack` is for path_of().
  std::optional<RecordLocation> find(Hash hash, std::uint32_t length) const;
  const Path& path_of(std::uint32_t pack) const { return packs_[pack]; }
  std::vector<Hash> hashes() const;
  /// Of the chunk at that place in hashes().
  std::uint32_t length_of(std::size_t index) const { return entries_[index].length; }

  /// Reads every record, and returns the fingerprints of the packs in which all are good. See
  /// Repository::check_parent.
  CheckedParts check(Pipeline& pipeline, PackIo& io, const Notary* notary) const;
  /// Stands for the records that find() knows in `pack`, in the file that has this `status`. Any
  /// write to that file changes it, and so does a new link, since no program can set a ctime.
  std::string fingerprint(std::uint32_t pack, const struct stat& status) const;

 private:
  struct Entry {
    Hash hash;
    std::uint32_t length = 0;
    RecordLocation record;
  };

  std::vector<Path> packs_;
  std::vector<Entry> entries_;                     // by hash
  std::vector<std::vector<std::size_t>> by_pack_;  // places in entries_, by offset
};

/// Reads the record at `location` in `pack`, and says whether it has that content. With a `notary`,
/// that is the judge.
bool is_reusable(PackIo& io, const PackFile& pack, RecordLocation location, Hash hash,
                 std::uint32_t length, const Notary* notary);

/// Throws if it cannot be had.
struct stat status_of_pack(int fd, const Path& path);

/// Throws unless it is still a file that only we could have written.
UniqueFd open_own_pack(const Path& path);

/// Makes `to` the same file as `from`, or failing that a clone or a copy of it, and opens it.
PackFile share_pack(const Path& from, const Path& to);

}  // namespace ckpt
