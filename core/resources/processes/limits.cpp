// Each process's resource limits. CRIU silently leaves out those that it may not raise so far.

#include <sys/resource.h>

#include "core/base/log.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace limits {

constexpr std::array<const char*, 16> kNames = {
    "CPU",     "FSIZE", "DATA",  "STACK",      "CORE",     "RSS",  "NPROC",  "NOFILE",
    "MEMLOCK", "AS",    "LOCKS", "SIGPENDING", "MSGQUEUE", "NICE", "RTPRIO", "RTTIME"};

rlimit limit_of(pid_t pid, std::size_t resource) {
  rlimit limit{};
  ::prlimit(pid, static_cast<__rlimit_resource>(resource), nullptr, &limit);
  return limit;
}

// The highest that a restore by this command could give.
std::uint64_t ceiling_of(std::size_t resource, const Privileges& privileges) {
  if (!privileges.limits) return limit_of(0, resource).rlim_max;
  return resource == RLIMIT_NOFILE ? number_in("/proc/sys/fs/nr_open").value_or(RLIM_INFINITY)
                                   : RLIM_INFINITY;
}

int highest_of(const DescriptorTable& table) {
  return table.files.empty() ? 0 : std::ranges::max(table.files, {}, &OpenFile::fd).fd;
}

// CRIU puts 32 descriptors of its own above the process's, and below a multiple of 128.
void check_room_above(pid_t pid, int fd, const Privileges& privileges, Blockers& blockers) {
  const std::uint64_t needed = round_up(static_cast<std::uint64_t>(fd) + 32, 128);
  if (needed <= ceiling_of(RLIMIT_NOFILE, privileges)) return;
  blockers.add(
      {pid,
       fmt::format(
           "the job has fd {}, and CRIU can restore that only with a limit of {} open files", fd,
           needed),
       fmt::format("Run ckpt under `ulimit -n {}`, or have the job use a lower number.", needed),
       ErrorId::kUndumpable});
}

void check_job(const SaveCheck& check) {
  for (const DescriptorTable& table : check.resources.descriptors)
    check_room_above(table.pid, highest_of(table), check.privileges, check.blockers);
}

void describe(const JobResources& resources, Manifest& manifest) {
  for (const DescriptorTable& table : resources.descriptors) {
    if (!resources.statuses.contains(table.pid)) continue;
    ProcessLimits limits{.pid = inner_id(table.pid), .highest_fd = highest_of(table)};
    for (std::size_t resource = 0; resource < kNames.size(); ++resource) {
      const rlimit limit = limit_of(table.pid, resource);
      limits.soft.push_back(limit.rlim_cur);
      limits.hard.push_back(limit.rlim_max);
    }
    manifest.limits.push_back(std::move(limits));
  }
}

// Calls `visit` with each limit that cannot come back, and the nearest that can.
void for_each_lowered(const RestoreScope& scope, const auto& visit) {
  for (std::size_t resource = 0; resource < kNames.size(); ++resource) {
    const std::uint64_t ceiling = ceiling_of(resource, scope.privileges);
    for (const ProcessLimits& limits : scope.manifest.limits) {
      if (resource < limits.hard.size() && limits.hard[resource] > ceiling)
        visit(limits.pid, resource, rlimit{std::min(limits.soft[resource], ceiling), ceiling});
    }
  }
}

void check_restore(const RestoreCheck& check) {
  for (const ProcessLimits& limits : check.manifest.limits)
    check_room_above(0, limits.highest_fd, check.privileges, check.blockers);
  for_each_lowered(check, [&](pid_t /*pid*/, std::size_t resource, rlimit limit) {
    check.blockers.add(
        {0,
         fmt::format("the job's hard RLIMIT_{} drops to {}, which is all that ckpt may give here",
                     kNames[resource], limit.rlim_max),
         "Run ckpt with a higher limit, or with CAP_SYS_RESOURCE.", ErrorId::kLimitLowered,
         Blocker::Weight::kWarns});
  });
}

// CRIU has left its own soft limit there too.
void finish_restore(const RestoreScope& scope, const BuiltJob& job) {
  for_each_lowered(scope, [&](pid_t pid, std::size_t resource, rlimit limit) {
    if (::prlimit(job.pids.at(pid), static_cast<__rlimit_resource>(resource), &limit, nullptr) != 0)
      log::note(os_error(fmt::format("give process {} its RLIMIT_{}", pid, kNames[resource]), errno)
                    .what());
  });
}

}  // namespace limits

const Kind kLimits = {.check_job = limits::check_job,
                      .describe = limits::describe,
                      .check_restore = limits::check_restore,
                      .finish_restore = limits::finish_restore};

}  // namespace ckpt::kinds
