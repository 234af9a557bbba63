#pragma once

#include "core/job/rebuild/site.h"

namespace ckpt {

/// `ckpt restore`. The job becomes a descendant of this process, which must have no others. If it
/// throws, nothing of the job is left, and the snapshot is as it was.
void restore(const Context& context, const SnapshotRef& source, const RestoreOptions& options,
             const SiteChoice& where);

}  // namespace ckpt
