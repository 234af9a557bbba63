#pragma once

#include "core/job/survey.h"

// Whether a snapshot's job can run on this host, now.
namespace ckpt {

/// Adds a blocker if the snapshot is not a whole job, or if the CPU lacks something it may use.
void check_kind_and_cpu(const Manifest& manifest, const HostInfo& here, Blockers& blockers);

/// Adds a blocker for another driver, another chip or a missing GPU.
void check_gpus(const Manifest& manifest, const Inventory& here, Blockers& blockers);

/// Adds a blocker for each of the job's PIDs that is in use. Waits a moment for a zombie to go.
void check_pids_free(const Manifest& manifest, Blockers& blockers);

/// If the kernel is about to hand out the job's PIDs, makes it skip them, or they would go to our
/// own threads and to CRIU. Call it before starting any.
void keep_pids_free(const Manifest& manifest);

/// The GPU memory that the job needs.
std::vector<GpuUse> gpu_needs(const Manifest& manifest);

}  // namespace ckpt
