// A limit on a process's addresses, within which CRIU too must work while it dumps the process.

#include "core/base/units.h"
#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace addresses {

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  // CRIU maps its code there, and an iovec for each private page, whether that is in use or not.
  constexpr std::uint64_t kCodeBytes = 128 * kKiB;
  constexpr std::uint64_t kBytesPerPage = 16;
  const pid_t pid = process.id.pid;
  const auto limit = keyed_number(proc_path(pid, "limits"), "Max address space");
  const auto map = check.resources.maps.find(pid);
  if (!limit || map == check.resources.maps.end()) return;
  std::uint64_t needed = kCodeBytes;
  for (const MemoryRegion& region : map->second) {
    const std::uint64_t bytes = region.end - region.begin;
    needed += bytes + (region.permissions.ends_with('p') ? bytes / kPageBytes * kBytesPerPage : 0);
  }
  if (needed <= *limit) return;
  check.blockers.add(
      {pid,
       fmt::format("process {} may have {} of addresses, and CRIU needs {} more to dump it", pid,
                   format_size(*limit), format_size(needed - *limit)),
       fmt::format("Raise its limit: prlimit --pid {} --as={}", pid, round_up(needed + kMiB, kMiB)),
       ErrorId::kUndumpable});
}

}  // namespace addresses

const Kind kAddresses = {.check_process = addresses::check_process};

}  // namespace ckpt::kinds
