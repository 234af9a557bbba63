#pragma once

#include <sched.h>
#include <sys/types.h>

#include <optional>
#include <string>

#include "core/base/file.h"
#include "core/format/manifest.h"

// What this host has, and how much of it a process may use. `root` stands for "/", so that tests
// can supply their own /proc and /sys.
namespace ckpt {

/// The host's name, kernel and CPU.
HostInfo describe_host();

/// The CPUs in the process's affinity mask, or fewer if its cgroup has a quota.
unsigned usable_cores(pid_t pid, const Path& root = "/");

/// The CPUs that the process's cgroup allows, if that has a cpuset that we can see.
std::optional<cpu_set_t> cpuset_of(pid_t pid);

/// The memory that the process could still take before it meets the host's limit or its cgroups'.
std::uint64_t free_memory(pid_t pid, const Path& root = "/");
/// Refuses unless we could take `bytes` more, so that we need not be killed to find out.
void require_memory(std::uint64_t bytes, const std::string& purpose);
/// The memory that the process could still take without nearing the host's limit or its cgroups'.
std::uint64_t spare_memory(pid_t pid, const Path& root = "/");

/// How many processes the kernel has killed for lack of memory, in any cgroup, since it started.
std::uint64_t out_of_memory_kills();

/// The anonymous and shared memory that the process has resident: about what CRIU will dump.
std::uint64_t resident_memory(pid_t pid);

/// The CPUs of the NUMA node that holds the PCI device `bus_id`. Nothing if the host has a single
/// node or does not know. Memory is placed where it is first touched, so threads that are bound to
/// these CPUs get their buffers on that node too.
std::optional<cpu_set_t> cpus_near_device(const std::string& bus_id, const Path& root = "/");

/// Whether its cgroup is frozen, as that of a paused container is.
bool is_frozen(pid_t pid);

}  // namespace ckpt
