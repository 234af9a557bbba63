#pragma once

#include "core/job/context.h"
#include "core/process/identity.h"
#include "core/process/saved_files/placement.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

struct RestoreOptions {
  RestoreSite site;
  GpuChoice gpus;
  Duration wait_for_gpu{0};
  Duration timeout{0};  ///< How long it may go without progress; 0 is no limit.
  /// The record of a migration. The job then stays frozen, and none of its code has run.
  Path arrival;
  NewIdentity identity;
};

/// `ckpt restore`. The job becomes a descendant of this process, which must have no others. If it
/// throws, nothing of the job is left, and the snapshot is as it was.
FileChanges restore(const Context& context, const SnapshotRef& source,
                    const RestoreOptions& options);

}  // namespace ckpt
