#pragma once

#include "core/job/rebuild/site.h"

namespace ckpt {

/// The snapshot's CUDA processes, by the IDs that they had. `name` is for errors.
std::vector<CudaProcess> cuda_processes_of(const Manifest& manifest, const std::string& name);

/// Whether the job lived so close to its cgroup's limit that ckpt's buffers have no room beside it.
bool barely_fits(const Snapshot& snapshot);

/// Storage would otherwise idle during the checks, and again while the GPU waits for CRIU.
void start_reading_early(const Context& context, const Snapshot& snapshot);

/// Gives the journal the IDs that we know the new processes by.
void note_processes(const Manifest& manifest, const PidMap& pids, Journal& journal);

}  // namespace ckpt
