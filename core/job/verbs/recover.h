#pragma once

#include "core/job/context.h"

namespace ckpt {

struct RecoverOptions {
  pid_t pid = 0;
  std::optional<Path> from;  ///< A good copy of the snapshot that has the GPU's state.
  /// A job that is frozen for a migration runs here, whatever its peer does.
  bool force = false;
};

/// `ckpt recover`: finishes or undoes whatever was interrupted. Does nothing to a running job.
void recover(const Context& context, const RecoverOptions& options);

/// The root of the journal that a dead `restore` of the directory `source` has left. For any other
/// kind of source, `source` is empty.
std::optional<pid_t> find_interrupted_restore(const JournalStore& journals, const Path& source);

}  // namespace ckpt
