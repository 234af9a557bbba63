#pragma once

#include "core/gpu/reservation.h"
#include "core/tracker/parking/protocol.h"

// What ckpt's commands ask of the arbiter of a shared GPU.
namespace ckpt {

/// Whether the process was started by `ckpt run --share`.
bool shares_gpus(pid_t pid);

/// Has other jobs parked until there is room for `needs`, if the process `pid` shares its GPUs and
/// they can be. The arbiter then gives that room to nobody for as long as the result is open.
UniqueFd claim_gpu_room(GpuHost& host, pid_t pid, const std::vector<GpuUse>& needs,
                        const Cancellation& cancellation);

/// The processes that this user's arbiter shows to them, if there is one.
std::map<pid_t, parking::Condition> list_tenants();

}  // namespace ckpt
