#pragma once

#include "core/job/preflight/survey.h"
#include "core/tracker/parking/protocol.h"

// A parked job has all that it needs to wake in its own processes. So these write no journal, and
// `resume` ends whatever a death in one of them has left.
namespace ckpt {

/// `ckpt suspend --keep-context`. If it throws, no process is kept parked.
void park(const Context& context, pid_t pid);

/// Nothing for a process that cannot be parked, or whose memory we may not read.
std::optional<parking::Condition> condition_of(pid_t pid);

/// Those of `processes` that are parked, and that no command has paused besides.
std::vector<ProcessId> parked_among(const std::vector<ProcessId>& processes);
/// The job's CUDA processes, if a wake is all that each of them needs.
std::optional<std::vector<ProcessId>> merely_parked(const Context& context, pid_t pid);
/// Wakes them. If a GPU has no room, it refuses and they stay parked.
void wake(const Context& context, const std::vector<ProcessId>& parked);
/// Lets those that park() has parked wake once there is room, and does not wait for that.
void end_holds(const Context& context, const std::vector<ProcessId>& processes);

}  // namespace ckpt
