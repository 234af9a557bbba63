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

/// How a rollback waits that a command starts by itself. The Ctrl-C that may have caused it only
/// takes its patience for GPU memory; it takes another to give it up.
GpuWait rollback_wait(const Context& context, Duration wait_for_gpu);

/// Runs `steps` with `journal` written. If they throw, rolls back and rethrows, with the outcome
/// that the job really had.
void run_or_roll_back(const Context& context, Journal& journal, Duration wait_for_gpu,
                      const std::function<void()>& steps);

/// `error`, met while rolling back, as the user is to hear it.
Error as_paused(const Error& error, const Journal& journal);

}  // namespace ckpt
