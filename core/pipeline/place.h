#pragma once

#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Where one snapshot is, or is to be: a directory, a peer, or a pipe.
class Place {
 public:
  virtual ~Place() = default;
  /// As the user would spell it.
  virtual std::string name() const = 0;
  /// Only what is in a directory on this host outlives ckpt for certain.
  virtual std::optional<Path> directory() const { return std::nullopt; }

  /// As those of Storage. A sink that is destroyed before its commit leaves nothing behind.
  virtual DestinationFacts examine(bool replace) = 0;
  virtual std::unique_ptr<SnapshotSink> create(bool replace) = 0;
  virtual Snapshot open(Storage::Trust trust) = 0;

  struct Copy {
    Manifest manifest;
    std::uint64_t reused_bytes = 0;  ///< As ChunkStore counts them.
  };

  /// Commits a copy of the snapshot to `sink`, record for record.
  virtual Copy copy_to(Pipeline& pipeline, SnapshotSink& sink);
};

/// `storage` must outlive it.
std::unique_ptr<Place> directory_place(Storage& storage, const Path& location);

}  // namespace ckpt
