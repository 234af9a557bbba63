#pragma once

#include "core/engine/device/side/filled_block.h"
#include "core/job/preflight/gpu_placement.h"

namespace ckpt {

/// Has `engine` begin to fill the GPUs with the snapshot's tracked memory, where that is of use,
/// and keep what it can use of the `earlier` blocks. The processes need not exist yet.
void fill_gpus_early(const Context& context, GpuEngine& engine, const Snapshot& snapshot,
                     const GpuPlacement& placement, FilledBlocks earlier);

struct RefillOptions {
  bool stays_stopped = false;  ///< None of the job's code is to run.
  /// Runs just before the job's own threads do, perhaps more than once.
  std::function<void()> before_running = [] {};
  /// Checks every chunk without the driver, for when that cannot go on until the job's threads do.
  std::function<void()> check_all;
};

/// Continues the journal's processes, which CRIU has left stopped, and has `engine` refill them
/// from what it has prefetched. Only the driver's threads run until every chunk has passed its
/// check, so a job whose snapshot turns out to be damaged has done nothing. If this throws, it has
/// been killed.
void refill_gpus(const Context& context, GpuEngine& engine, const Journal& journal,
                 const RefillOptions& options);

}  // namespace ckpt
