#pragma once

#include "tools/service/request.h"
#include "tools/service/result.h"

// The one way in: the command line, the server and the stand-ins all make their requests here.
namespace ckpt::service {

/// Whether to wait for a worker that has given its result, and has only its exit left. The last
/// process to leave a GPU spends 50 to 150 ms of that in the driver. But a restored job gets its
/// final parent only when the worker has gone.
enum class WorkersExit { kAwaited, kLeft };

/// Runs in a worker whose caller has been killed, and so cannot report the result itself.
using ReportInstead = std::function<void(const Result&)>;

/// Carries out the request. A failure is in the result, which the caller is to report. Call it
/// before starting any thread.
///
/// An InWorker verb runs in a detached worker, to which this process passes on its signals; they
/// stay blocked afterwards. If this process is interrupted or killed, the worker rolls back. If the
/// worker is killed, this process recovers the job. If their cgroup is, a Guardian does.
///
/// After any other verb a thread may still be blocked in the driver, so end with std::_Exit.
Result run(const Request& request, const ReportInstead& report_instead = log_problems,
           WorkersExit exit = WorkersExit::kAwaited);

/// After run() of an InWorker verb: passes such signals on to `child` until it ends, and reaps any
/// orphans. Returns its wait status, or nothing if it is not our child.
std::optional<int> await_child(pid_t child);

}  // namespace ckpt::service
