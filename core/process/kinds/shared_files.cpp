// Files in /dev/shm. They are found among the other files; store_shared_files and PlacedSharedFiles
// carry their content.

#include "core/process/shared_files.h"

#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void check_restore(const RestoreCheck& check) {
  // A clone gets a /dev/shm of its own.
  if (!check.site.clone) check.blockers.add(conflicting_shared_files(check.snapshot));
}

}  // namespace

const Kind kSharedFiles = {.check_restore = check_restore};

}  // namespace ckpt::kinds
