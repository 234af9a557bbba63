#include "core/os/privileges.h"

#include <linux/capability.h>

#include "core/os/procfs.h"

namespace ckpt {

Privileges Privileges::current() {
  const std::uint64_t effective = keyed_number("/proc/self/status", "CapEff", 16).value_or(0);
  const auto has = [&](unsigned capability) { return (effective >> capability & 1U) != 0; };
  return {.trace = has(CAP_SYS_PTRACE),
          .admin = has(CAP_SYS_ADMIN),
          .limits = has(CAP_SYS_RESOURCE),
          .clock = has(CAP_SYS_TIME)};
}

}  // namespace ckpt
