#pragma once

#include "core/base/blockers.h"
#include "core/pipeline/chunk_store.h"
#include "core/resources/capture.h"
#include "core/resources/saved_files/tree.h"

namespace ckpt {

/// Takes the files that --files names into a snapshot.
class FileCapture final : public Capture {
 public:
  using Filter = std::function<bool(const FoundFile&)>;

  /// `paths` are absolute, and have no symbolic links. `takes` sees parents first.
  FileCapture(const CaptureScope& scope, const std::vector<Path>& paths, Filter takes = nullptr);

  /// Also warns of each file that the job writes to and that is not among them.
  void check(const JobResources& job, Blockers& blockers) override;
  /// The part of that which walks them, and finds too many or one that cannot be read.
  void check_tree(Blockers& blockers) const;
  /// Stores their contents, so that the pause reads only what changes.
  void prepare(const JobResources& job, ChunkStore& store) override;
  void capture(const JobResources& job, ChunkStore& store, ChunkStore& spool,
               Manifest& manifest) override;

 private:
  std::vector<FoundFile> find() const;

  Pipeline& pipeline_;
  const std::optional<Path> destination_;
  const Filter takes_;
  std::vector<std::string> paths_;
  /// Only files whose times tell of any write since.
  std::map<FileIdentity, std::vector<RecordHeader>> stored_;
};

}  // namespace ckpt
