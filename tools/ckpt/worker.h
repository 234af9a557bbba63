#pragma once

#include "tools/ckpt/command_line.h"

namespace ckpt {

/// Runs a command that touches a job in a detached worker, prints its result, and returns the exit
/// code. If this process is interrupted or killed, the worker rolls back; if the worker is killed,
/// this process recovers the job. Call it before starting any thread.
int run_in_worker(const Invocation& invocation);

}  // namespace ckpt
