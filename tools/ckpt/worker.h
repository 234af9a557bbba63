#pragma once

#include "tools/ckpt/command_line.h"

namespace ckpt {

/// Whether to wait for a worker that has printed its result and has only its exit left.
enum class WorkersExit { kAwaited, kLeft };

/// Runs a command that touches a job in a detached worker, prints its result, and returns the exit
/// code. If this process is interrupted or killed, the worker rolls back; if the worker is killed,
/// this process recovers the job; if their cgroup is, a Guardian does. Call it before starting any
/// thread.
int run_in_worker(const Invocation& invocation);

/// What came of a command in a worker.
struct Verdict {
  int exit_code = 0;
  pid_t job = 0;
  ErrorId error_id = ErrorId::kOther;
  bool has_failed_after = false;
  int signal = 0;  ///< The last that this process got meanwhile, and passed on.
};

/// The part of run_in_worker() that can be repeated. It leaves signals blocked.
Verdict run_once_in_worker(const Invocation& invocation, WorkersExit exit = WorkersExit::kAwaited);
/// Waits for one of the signals that interrupt a command, after the above. 0 if none came.
int await_interruption(Duration patience);

}  // namespace ckpt
