#pragma once

#include "core/base/blockers.h"
#include "core/engine/device/tracker_link.h"

// Driver 580 restores a process without the means to interrupt its kernels, and the GPU then ends
// the process if a kernel runs long while another context waits. Its tracker can mend that: see
// core/tracker/session/preemption.h.
namespace ckpt {

/// For a process that the driver runs, and whose gate is closed. `has_company` says that another
/// process of the job is on its GPU. Returns why the process must not run, if the repair failed.
std::optional<Blocker> repair_preemption(TrackerLink& link, pid_t pid, bool has_company);

/// The same for a process that an engine has restored without closing its gate. The gate is closed
/// meanwhile, and stays so if this throws for a failure that `tolerance` does not allow.
void repair_preemption_of_running(const CudaProcess& process, const Tolerance& tolerance);

/// For a process whose tracker knows beforehand that the repair would fail.
Blocker unrepairable_preemption(pid_t pid);

}  // namespace ckpt
