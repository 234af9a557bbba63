#pragma once

#include "core/gpu/reservation.h"
#include "core/tracker/parking/protocol.h"

// What ckpt's commands ask of the arbiter of a shared GPU.
namespace ckpt {

/// Whether the process was started by `ckpt run --share`.
bool shares_gpus(pid_t pid);

/// Has other jobs parked until there is room for `needs`, if the process `pid` shares its GPUs and
/// they can be. They neither wake nor allocate for as long as the result is open, since the driver
/// loses a process for which it finds no room.
UniqueFd claim_gpu_room(GpuHost& host, pid_t pid, const std::vector<GpuUse>& needs,
                        const Cancellation& cancellation);

/// Ends the arbiters among `processes`. An arbiter is an orphan, and so the child of a job that
/// adopts those, as a container's first process does. It must not be in that job's snapshot.
void end_arbiters_among(const std::vector<pid_t>& processes);

/// The processes that this user's arbiter shows to them, if there is one.
std::map<pid_t, parking::Condition> list_tenants();

}  // namespace ckpt
