#pragma once

#include <sys/types.h>

namespace ckpt {

/// CRIU restores a thread that was waiting in a system call just before that call, so a signal that
/// is pending by then does not end the wait. This puts the stopped `thread` back into the call.
void reenter_waiting_call(pid_t thread);

}  // namespace ckpt
