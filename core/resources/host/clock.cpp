// The job's monotonic clock, which CRIU continues in a time namespace.

#include <unistd.h>

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace clock {

void check_restore(const RestoreCheck& check) {
  if (!check.privileges.clock && ::access("/proc/self/ns/time", F_OK) == 0) {
    check.blockers.add(
        {0, "ckpt lacks CAP_SYS_TIME, which CRIU needs to give the job its clock back",
         "Run it with sudo; in a container, add --cap-add SYS_TIME.", ErrorId::kNoPrivileges});
  }
}

}  // namespace clock

const Kind kClock = {.check_restore = clock::check_restore};

}  // namespace ckpt::kinds
