#pragma once

#include "tools/ckpt/command_line.h"

namespace ckpt {

/// Wires the pipeline to its storage, runs the command in this process, and returns how it went.
Result execute(const Invocation& invocation);

}  // namespace ckpt
