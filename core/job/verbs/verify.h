#pragma once

#include "core/job/context.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

/// `ckpt verify`: every record, and those of all nodes' parts.
void verify(const Context& context, const SnapshotRef& source);

}  // namespace ckpt
