#pragma once

#include "core/pipeline/chunk_store.h"
#include "core/store/repository.h"

namespace ckpt {

/// Where one snapshot is, or is to be: a name in a repository, or a pipe.
class SnapshotRef {
 public:
  virtual ~SnapshotRef() = default;
  /// As the user would spell it.
  virtual std::string name() const = 0;
  /// Only what is in a directory on this host outlives ckpt for certain.
  virtual std::optional<Path> directory() const { return std::nullopt; }

  /// As those of Repository.
  virtual DestinationFacts examine(bool replace) = 0;
  virtual std::unique_ptr<SnapshotSink> create(const CreateOptions& options) = 0;
  virtual Snapshot open(Trust trust) = 0;

  struct Copy {
    Manifest manifest;
    std::uint64_t reused_bytes = 0;  ///< As ChunkStore counts them.
  };

  /// Commits a copy of the snapshot to `sink`, record for record.
  virtual Copy copy_to(Pipeline& pipeline, SnapshotSink& sink);
};

/// The snapshot `name` of `repository`. It must outlive all that it returns.
std::unique_ptr<SnapshotRef> snapshot_in(std::shared_ptr<Repository> repository, std::string name);

Error needs_later_format();

}  // namespace ckpt
