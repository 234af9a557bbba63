#pragma once

#include <sys/types.h>

namespace ckpt {

/// Makes the stopped process's descriptor `theirs` a copy of `ours`.
void replace_descriptor(pid_t pid, int theirs, int ours, bool close_on_exec);

}  // namespace ckpt
