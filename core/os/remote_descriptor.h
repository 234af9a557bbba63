#pragma once

#include <sys/types.h>

namespace ckpt {

/// Makes the stopped process's descriptor `theirs` a copy of `ours`. Its epolls that watched the
/// old file watch the new one.
void replace_descriptor(pid_t pid, int theirs, int ours, bool close_on_exec);

}  // namespace ckpt
