#pragma once

#include "core/job/context.h"
#include "core/job/journal.h"

// Getting a paused job running again. A failed command, `recover` and `resume` all take this one
// way, which starts from what it finds and so can be repeated.
namespace ckpt {

/// `ckpt recover`: finishes or undoes whatever was interrupted. Does nothing to a running job.
/// With `force`, a job that is frozen for a migration runs here, whatever its peer does.
void recover(const Context& context, pid_t pid, const std::optional<Path>& from, bool force);

/// `ckpt resume`. Until the driver is asked, a failure leaves the job suspended.
void resume(const Context& context, pid_t pid, const std::optional<Path>& from);

/// Brings the journal's job to running, and closes the journal. `from` overrides where the GPU's
/// state is looked for. If it throws kDied, the survivors run; otherwise the journal stays.
void bring_back(const Context& context, Journal& journal, const std::optional<Path>& from);

/// `error`, met while bringing a job back, as the user is to hear it.
Error as_paused(const Error& error, const Journal& journal);

}  // namespace ckpt
