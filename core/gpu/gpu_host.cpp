#include "core/gpu/gpu_host.h"

#include <fmt/core.h>

#include <array>

namespace ckpt {

std::shared_future<Inventory> GpuHost::inventory_in_background() {
  return run_detached([self = shared_from_this()] { return self->inventory(); });
}

std::string_view to_string(GpuState state) {
  constexpr std::array kNames = {"running", "locked",        "checkpointed",
                                 "failed",  "checkpointing", "restoring"};
  return kNames.at(static_cast<std::size_t>(state));
}

Error death_of(pid_t pid) {
  return {Outcome::kDied, fmt::format("process {} of the job has died", pid),
          "Look for the reason in the job's log and in dmesg, and restore it from a snapshot.",
          ErrorId::kJobDied};
}

Error lock_timeout_of(pid_t pid) {
  return {Outcome::kUndone,
          fmt::format("GPU work of process {} did not finish within the lock timeout", pid),
          "Raise --lock-timeout, or wait until the kernel ends.", ErrorId::kLockTimeout};
}

}  // namespace ckpt
