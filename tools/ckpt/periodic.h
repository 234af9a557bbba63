#pragma once

#include "tools/ckpt/command_line.h"

namespace ckpt {

/// `ckpt save --every`: saves in a worker again and again, until the job ends or a signal comes.
/// Returns the exit code. Call it before starting any thread.
int run_periodically(Invocation invocation);

}  // namespace ckpt
