#pragma once

#include "core/job/context.h"

// Getting a paused job running again. A failed command, `recover` and `resume` all take this one
// way, which starts from what it finds and so can be repeated.
namespace ckpt {

struct RollbackOptions {
  GpuWait wait;
  std::optional<Path> from;  ///< Overrides where the GPU's state is looked for.
};

/// Brings the journal's job to running, and closes the journal. If it throws kDied, the survivors
/// run; otherwise the journal stays.
void roll_back(const Context& context, Journal& journal, const RollbackOptions& options);

/// How a command waits in a rollback that it has started by itself. After one Ctrl-C, the rollback
/// runs but does not wait for free GPU memory. A second Ctrl-C gives it up.
GpuWait rollback_wait(const Context& context);

/// Writes the first journal of a command that pauses a job. From here on, even if this throws, the
/// command must end by closing the journal, by leaving it for another, or by abort_after().
void begin_command(const Context& context, Journal& journal);

/// Rolls back such a command, which has failed with `cause`. Returns the error to report, which has
/// the outcome that the job really had.
[[nodiscard]] Error abort_after(const Error& cause, const Context& context, Journal& journal);

/// `error`, met while rolling back, as the user is to hear it.
Error as_paused(const Error& error, const Journal& journal);

}  // namespace ckpt
