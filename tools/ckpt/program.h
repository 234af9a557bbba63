#pragma once

#include "tools/ckpt/command_line.h"

namespace ckpt {

/// The exit status for a failure of its own, where ckpt otherwise exits with its job's.
inline constexpr int kOwnFailureAsParent = 125;

/// This program under its own name. Returns the exit status.
int run_as_ckpt(std::span<char*> words);

/// Makes the request, prints its result, and returns the exit status.
int run_invocation(const Invocation& invocation);

/// `ckpt run`: `words` are what follows it. Returns the exit status, unless it becomes the command.
int run_job(std::span<char*> words);

}  // namespace ckpt
