#pragma once

#include "core/job/context.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

/// `ckpt copy`: record for record, each checked and none recompressed.
void copy(const Context& context, const SnapshotRef& source, const SnapshotRef& destination,
          bool replace);

}  // namespace ckpt
