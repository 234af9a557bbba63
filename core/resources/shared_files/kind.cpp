// Files in /dev/shm. They are found among the other files, and the snapshot carries their content.

#include "core/resources/kind.h"

#include "core/resources/files/file_access.h"
#include "core/resources/shared_files/shared_files.h"

namespace ckpt::kinds {
namespace shared_files {

void describe(const JobResources& resources, Manifest& manifest) {
  for (const HeldFile& file : resources.files) {
    if (S_ISDIR(file.status.st_mode) && is_in_shared_memory(file.path) &&
        Path(file.path).has_filename())
      note_directory(manifest, file.path, file.open().get());
  }
}

void check_restore(const RestoreCheck& check) {
  // A clone gets a /dev/shm of its own.
  if (!check.options.clone) check.blockers.add(conflicting_shared_files(check.snapshot));
}

class Contents final : public Capture {
 public:
  explicit Contents(const CaptureScope& scope) : pipeline_(scope.pipeline) {}

  void capture(const JobResources& job, ChunkStore& /*store*/, ChunkStore& spool,
               Manifest& manifest) override {
    manifest.shared_files = store_shared_files(pipeline_, job.files, spool, manifest.streams);
  }

 private:
  Pipeline& pipeline_;
};

}  // namespace shared_files

const Kind kSharedFiles = {.describe = shared_files::describe,
                           .capture = make<shared_files::Contents>,
                           .check_restore = shared_files::check_restore,
                           .rebuild = make<PlacedSharedFiles>};

}  // namespace ckpt::kinds
