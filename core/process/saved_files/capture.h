#pragma once

#include "core/base/blockers.h"
#include "core/pipeline/chunk_store.h"
#include "core/process/resources.h"
#include "core/process/saved_files/tree.h"

namespace ckpt {

/// Takes the files that --files names into a snapshot.
class FileCapture {
 public:
  using Filter = std::function<bool(const FoundFile&)>;

  /// `paths` are absolute, and have no symbolic links. `takes` sees parents first.
  FileCapture(Pipeline& pipeline, const std::vector<Path>& paths, Filter takes = nullptr);

  /// Adds what keeps them from being saved to `destination`, and a warning for each file that the
  /// job writes to and that is not among them.
  void check(const JobResources& job, const std::optional<Path>& destination,
             Blockers& blockers) const;
  /// Stores their contents while the job runs, so that the pause reads only what changes.
  void store_ahead(const JobResources& job, ChunkStore& store);
  /// Adds them to `manifest` as they are now, with the job frozen. `store` is the one that
  /// store_ahead() was given. `spool` leads there too, and takes the first changes.
  void capture(const JobResources& job, ChunkStore& store, ChunkStore& spool, Manifest& manifest);

 private:
  std::vector<FoundFile> find() const;

  Pipeline& pipeline_;
  const Filter takes_;
  std::vector<std::string> paths_;
  /// Only files whose times tell of any write since.
  std::map<FileIdentity, std::vector<RecordHeader>> stored_;
};

}  // namespace ckpt
