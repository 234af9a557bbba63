#pragma once

#include "core/resources/rebuild.h"
#include "core/resources/saved_files/tree.h"

namespace ckpt {

/// How the saved paths differ from the snapshot. It points into the manifest.
struct FileDifferences {
  std::vector<const SavedFile*> to_make;  ///< Missing or changed; parents first.
  std::vector<FoundFile> changed;         ///< What stands in the place of some of those.
  /// Those of `to_make` that are still the very files that the job has open.
  std::set<const SavedFile*> still_open;
  std::vector<FoundFile> appeared;  ///< Without what is in such a directory.
  /// Directories with another mode, owner or attributes.
  std::vector<const SavedFile*> to_adjust;
  std::vector<const SavedFile*> unfinished;  ///< Directories that a killed restore has made.
  std::vector<const SavedFile*> touched;     ///< Only their time of modification differs.
};

/// Changes nothing, and reads each file that is not certain to be the very one that was saved.
FileDifferences compare_saved_files(const RestoreScope& restore);

/// What keeps the job from running, and warnings.
std::vector<Blocker> objections_to(const FileDifferences& differences, const RestoreScope& restore);

}  // namespace ckpt
