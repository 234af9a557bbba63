#pragma once

#include "core/job/context.h"

namespace ckpt {

/// The first step of `resume` and `recover`. Waits for other commands to finish with the job that
/// `pid` is part of, and locks it.
JobLock lock_paused_job(const Context& context, pid_t pid);

/// A job that has no journal, because another tool paused it or the journal was lost, gets one as
/// if it were suspended, not yet written. Where it is not known which GPUs the job had, one that
/// `takes_risk` needs only one with room.
Journal journal_of_paused_job(const Context& context, pid_t pid, bool takes_risk = false);

}  // namespace ckpt
