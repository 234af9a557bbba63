#pragma once

#include "core/job/context.h"

namespace ckpt {

/// The first step of `resume` and `recover`. Waits for other commands to finish with the job that
/// `pid` is part of, locks it, and returns its journal. A job that has none, because another tool
/// paused it or the journal was lost, gets one as if it were suspended, not yet written.
/// Where it is not known which GPUs the job had, one that `takes_risk` needs only one with room.
std::pair<JobLock, Journal> lock_paused_job(const Context& context, pid_t pid,
                                            bool takes_risk = false);

}  // namespace ckpt
