#pragma once

#include "tools/ckpt/command_line.h"

namespace ckpt {

/// This program under its own name. Returns the exit status.
int run_as_ckpt(std::span<char*> words);

/// Makes the request, prints its result, and returns the exit status.
int run_invocation(const Invocation& invocation);

/// `ckpt run`: `words` are what follows it. Returns only after its help.
void run_job(std::span<char*> words);

}  // namespace ckpt
