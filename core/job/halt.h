#pragma once

#include <functional>

#include "core/job/journal.h"

// Stopping and ending a job's processes.
namespace ckpt {

/// `what` tells the user what the wait is for.
void wait_until_gone(const std::vector<ProcessId>& processes, const std::string& what);

/// Kills the journal's processes, waits until they are gone, and closes the journal.
void end_job(Storage& storage, const Journal& journal);

/// Sends SIGSTOP to `processes`, which something holds still until `let_go`, and waits for it to
/// act.
void stop_processes(const std::vector<ProcessId>& processes, const std::function<void()>& let_go);

}  // namespace ckpt
