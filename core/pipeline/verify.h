#pragma once

#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Checks what loading every stream would not read, such as zeros and overwritten chunks.
void verify_unneeded_records(Pipeline& pipeline, Snapshot& snapshot);

/// Checks each chunk of the GPUs' state.
void verify_gpu_state(Pipeline& pipeline, Snapshot& snapshot);

/// Checks every byte of every pack. Throws a
/// kDamaged error that names the first bad file.
void verify_snapshot(Pipeline& pipeline, Snapshot& snapshot);

}  // namespace ckpt
