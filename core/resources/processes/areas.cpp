// Kinds of mapping that CRIU cannot dump, or not in full.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace areas {

void check_process(const SaveCheck& check, const ProcessStatus& process) {
  const pid_t pid = process.id.pid;
  const auto has = [&](std::string_view name) {
    return std::ranges::count(check.resources.maps.at(pid), fmt::format("{} (deleted)", name),
                              &MemoryRegion::path) > 0;
  };
  if (has("/[aio]")) {
    check.blockers.add({pid,
                        fmt::format("process {} has a kernel AIO context, and any request that is "
                                    "under way there would never complete",
                                    pid),
                        "The kernel does not show those requests. Make sure that there are none.",
                        ErrorId::kAioRequests, Blocker::Weight::kDiffers});
  }
  // CRIU learns to tell such a mapping by making one.
  if (has("/anon_hugepage") && keyed_number("/proc/meminfo", "Hugetlb") == 0 &&
      number_in("/proc/sys/vm/nr_overcommit_hugepages") == 0) {
    check.blockers.add(
        {pid,
         fmt::format(
             "process {} has mapped huge pages, which CRIU cannot dump on a host that has none",
             pid),
         "Give the host some with `sysctl vm.nr_hugepages`, and remove /run/criu.kdat.",
         ErrorId::kUndumpable});
  }
  if (has("/secretmem")) {
    check.blockers.add(
        {pid, fmt::format("process {} has mapped secret memory, which nobody else can read", pid),
         "Unmap it in the job.", ErrorId::kUndumpable});
  }
}

}  // namespace areas

const Kind kAreas = {.check_process = areas::check_process};

}  // namespace ckpt::kinds
