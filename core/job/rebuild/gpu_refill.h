#pragma once

#include "core/job/context.h"

namespace ckpt {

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
