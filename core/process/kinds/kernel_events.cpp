// Performance counters and userfaultfd, which CRIU cannot dump.

#include "core/process/kinds/table.h"

namespace ckpt::kinds {
namespace {

void check_descriptor(const SaveCheck& check, pid_t pid, const OpenFile& file) {
  const std::string& target = file.target;
  if (target != "anon_inode:[perf_event]" && target != "anon_inode:[userfaultfd]") return;
  check.blockers.add(undumpable(pid, file, "a " + target.substr(target.find('[')) + " descriptor",
                                "Close it in the job."));
}

}  // namespace

const Kind kKernelEvents = {.check_descriptor = check_descriptor};

}  // namespace ckpt::kinds
