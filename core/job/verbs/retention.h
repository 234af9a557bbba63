#pragma once

#include "core/job/context.h"
#include "core/store/retention.h"

namespace ckpt {

/// For `ckpt list`, `delete` and `prune`. It spares the snapshots that this host's journals name.
Housekeeper housekeeper_for(const Context& context);

}  // namespace ckpt
