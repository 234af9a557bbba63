#include "core/criu/late_plan.h"

#include <unistd.h>

#include <set>

#include "core/criu/forked_memory.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

std::uint64_t sum_of_sizes(pid_t pid, const char* file, std::initializer_list<const char*> keys) {
  std::uint64_t sum = 0;
  for (const char* key : keys) sum += kKiB * keyed_number(proc_path(pid, file), key).value_or(0);
  return sum;
}

std::uint64_t private_memory(pid_t pid) {
  return sum_of_sizes(pid, "status", {"RssAnon", "VmSwap"});
}

}  // namespace

std::uint64_t least_free_memory(const std::vector<pid_t>& pids) {
  std::set<std::string> cgroups;
  std::uint64_t least = kStreamBytesMax;
  for (const pid_t pid : pids) {
    if (cgroups.insert(read_text(proc_path(pid, "cgroup")).value_or("")).second)
      least = std::min(least, free_memory(pid));
  }
  return least;
}

bool LatePlan::is_worth_forking(pid_t pid) {
  return private_memory(pid) >= 32 * kMiB && ForkedMemory::can_fork(pid);
}

std::uint64_t LatePlan::reserve_beside(std::uint64_t for_forks) {
  return 256 * kMiB + for_forks / 32;
}

std::uint64_t LatePlan::room_for_forks(const std::vector<pid_t>& pids) const {
  std::uint64_t pages = 0;
  std::uint64_t tables = 0;
  for (const pid_t pid : pids) {
    if (!is_worth_forking(pid)) continue;
    pages += private_memory(pid);
    tables += sum_of_sizes(pid, "status", {"VmPTE"});
  }
  const std::uint64_t room = minus_or_zero(pages, counted_twice) + tables;
  const std::uint64_t wanted = room + 2 * reserve_beside(room);
  const bool fits = room <= limits.bytes_max && wanted <= least_free_memory(pids) &&
                    (limits.set_aside == 0 || wanted + limits.set_aside <= free_memory(::getpid()));
  return fits ? room : 0;
}

std::uint64_t LatePlan::room_for_copies(std::uint64_t for_forks, std::uint64_t taken) const {
  const std::uint64_t for_others = for_forks + 2 * reserve_beside(for_forks) + limits.set_aside;
  return std::min(minus_or_zero(limits.bytes_max, for_forks),
                  minus_or_zero(spare_memory(::getpid()) + taken, for_others));
}

LatePlan LatePlan::make(const std::vector<pid_t>& pids, const Limits& limits) {
  LatePlan plan{.limits = limits};
  std::uint64_t for_forks = plan.room_for_forks(pids);
  // This walks all their pages, so it is asked only if it matters.
  if (for_forks == 0 && pids.size() > 1) {
    for (const pid_t pid : pids) {
      if (!is_worth_forking(pid)) continue;
      plan.counted_twice += minus_or_zero(sum_of_sizes(pid, "smaps_rollup", {"Anonymous"}),
                                          sum_of_sizes(pid, "smaps_rollup", {"Pss_Anon"}));
    }
    for_forks = plan.room_for_forks(pids);
  }
  std::uint64_t all = 0;
  std::uint64_t rest = 0;
  for (const pid_t pid : pids) {
    const std::uint64_t bytes = resident_memory(pid);
    // The edges of a forked process's areas are copied too.
    const bool is_forked = for_forks > 0 && is_worth_forking(pid);
    all += bytes;
    rest += is_forked ? minus_or_zero(bytes + 32 * kMiB, private_memory(pid)) : bytes;
  }
  const std::uint64_t for_copies = plan.room_for_copies(for_forks, 0);
  if (for_forks == 0 && rest > for_copies) return {};
  plan.bytes = all;
  plan.copied_bytes = std::min(rest, for_copies);
  plan.claimed = for_forks + 2 * reserve_beside(for_forks) + plan.copied_bytes;
  return plan;
}

}  // namespace ckpt
