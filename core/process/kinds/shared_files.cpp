// Files in /dev/shm. They are found among the other files; store_shared_files and PlacedSharedFiles
// carry their content.

#include "core/process/shared_files.h"

#include "core/process/file_access.h"
#include "core/process/kinds/table.h"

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
  if (!check.site.clone) check.blockers.add(conflicting_shared_files(check.snapshot));
}

}  // namespace shared_files

const Kind kSharedFiles = {.describe = shared_files::describe,
                           .check_restore = shared_files::check_restore};

}  // namespace ckpt::kinds
