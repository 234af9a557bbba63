#pragma once

#include <functional>

#include "core/job/context.h"

// Stopping, continuing and ending a job's processes.
namespace ckpt {

void signal_all(const std::vector<ProcessId>& processes, int signal);

/// Thaws the job, and sends SIGCONT to the processes that ckpt has stopped.
void continue_job(const Journal& journal);

/// `what` tells the user what the wait is for.
void wait_until_gone(const std::vector<ProcessId>& processes, const std::string& what,
                     const Cancellation& cancellation);

/// Kills the journal's processes, waits until they are gone, and closes the journal.
void end_job(const Context& context, const Journal& journal);

/// Kills all but the first of `processes`, which must be stopped, and has their parents reap them.
/// As orphans they would keep their PIDs until whoever inherits them gets round to that. None of
/// the job's code runs. What this fails to do, end_job does.
void end_descendants(const std::vector<ProcessId>& processes) noexcept;

/// Sends SIGSTOP to `processes`, which a tracer keeps still until `let_go`, and waits for it to
/// act. The signal comes before any of their code.
void stop_processes(const std::vector<ProcessId>& processes, const std::function<void()>& let_go,
                    const Cancellation& cancellation);

/// Puts a stopped job where not even SIGCONT makes it run, as far as cgroups can be made here. Only
/// continue_job() and end_job() let it go. Throws if it has been continued already.
void freeze_job(const Context& context, Journal& journal);

}  // namespace ckpt
