#pragma once

#include <optional>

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

 private:
  struct Entry {
    Hash hash;
    std::uint32_t length = 0;
    RecordLocation record;
  };

  std::vector<Path> packs_;
  std::vector<Entry> entries_;  // by hash
};

/// Throws unless it is still a file that only we could have written.
UniqueFd open_own_pack(const Path& path);

/// Makes `to` the same file as `from`, or failing that a clone or a copy of it, and opens it.
PackFile share_pack(const Path& from, const Path& to);

}  // namespace ckpt
