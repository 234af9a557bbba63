#pragma once

#include "core/job/context.h"

namespace ckpt {

/// `ckpt recover`: finishes or undoes whatever was interrupted. Does nothing to a running job.
/// With `force`, a job that is frozen for a migration runs here, whatever its peer does.
void recover(const Context& context, pid_t pid, const std::optional<Path>& from, bool force);

/// `ckpt resume`. Until the driver is asked, a failure leaves the job suspended.
void resume(const Context& context, pid_t pid, const std::optional<Path>& from);

}  // namespace ckpt
