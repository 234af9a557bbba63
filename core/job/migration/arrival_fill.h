#pragma once

#include "core/engine/device/side/filled_block.h"
#include "core/gpu/gpu_host.h"
#include "core/pipeline/pipeline.h"

namespace ckpt {

/// Decodes the chunks that a pre-copy has sent into blocks on the GPUs that the job would get now.
/// `sent` is as for MigrationTarget::fill. It passes over GPUs as SideFill does, and has left them
/// all when it returns.
FilledBlocks fill_for_arrival(GpuHost& host, Pipeline& pipeline, const Snapshot& sent,
                              const GpuChoice& choice);

}  // namespace ckpt
