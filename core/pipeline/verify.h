#pragma once

#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Checks every byte of every pack, including records that the index does not use. Throws a
/// kDamaged error that names the first bad file.
void verify_snapshot(Pipeline& pipeline, Snapshot& snapshot);

}  // namespace ckpt
