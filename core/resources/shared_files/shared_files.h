#pragma once

#include <vector>

#include "core/os/namespaces.h"
#include "core/pipeline/chunk_store.h"
#include "core/resources/files/job_files.h"
#include "core/resources/rebuild.h"

// The files in /dev/shm that a job holds: semaphores and shared memory. They are part of its
// memory, but CRIU takes them for files that will still be there.
namespace ckpt {

/// Stores them as new streams at the end of `streams`. CRIU must be holding the job, since the
/// links that it has made are among their names.
std::vector<SharedFile> store_shared_files(Pipeline& pipeline, const std::vector<HeldFile>& files,
                                           ChunkStore& store, std::vector<StreamInfo>& streams);

/// A blocker for each whose name now belongs to other content, which is in use or not the job's.
std::vector<Blocker> conflicting_shared_files(const Snapshot& snapshot);

/// Puts a snapshot's shared files in place, over unused ones that differ. Until keep(), destroying
/// it puts everything back.
class PlacedSharedFiles final : public Rebuild {
 public:
  explicit PlacedSharedFiles(const RestoreScope& scope)
      : pipeline_(scope.pipeline), snapshot_(scope.snapshot) {}
  ~PlacedSharedFiles() override;

  void place_within(const Namespaces& namespaces, StandIns& stand_ins) override;
  void keep() override { kept_ = true; }

 private:
  struct Entry {
    UniqueFd directory;
    Path name;
  };

  UniqueFd create(const Namespaces& namespaces, const SharedFile& file) const;

  Pipeline& pipeline_;
  Snapshot& snapshot_;
  std::vector<Entry> made_;
  bool kept_ = false;
};

}  // namespace ckpt
