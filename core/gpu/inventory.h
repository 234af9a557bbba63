#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/base/units.h"
#include "core/format/manifest.h"

namespace ckpt {

/// A process takes up to 8 MiB more of a GPU than NVML puts down to it (driver 580, whatever its
/// size), and a Restore that lacks them fails for good.
inline constexpr std::uint64_t kRestoreMarginBytes = 16 * kMiB;

struct Gpu {
  GpuInfo info;
  std::string bus_id;  ///< As sysfs spells it.
  std::uint64_t free_bytes = 0;
  std::map<pid_t, std::uint64_t> users;  ///< Bytes by process; 0 if NVML does not say which.
  unsigned number = 0;                   ///< As nvidia-smi counts.
  std::string device_node;               ///< Such as /dev/nvidia3, or empty if NVML does not say.
};

/// The sum of `needs` on each GPU, with their margins.
std::map<std::string, std::uint64_t> totals_of(const std::vector<GpuUse>& needs);

/// A GPU that has failed, or that MIG divides.
struct UnusableGpu {
  Gpu gpu;  ///< As far as it is known.
  Blocker blocker;
};

/// This host's GPUs at one moment.
struct Inventory {
  const Gpu* find(const std::string& uuid) const;
  /// The memory that `pid` uses. Where NVML's PIDs are not ours, as in some containers, that of
  /// all unknown processes together: see share_out.
  std::vector<GpuUse> use_of(pid_t pid) const;
  /// Whether NVML knows the process by our PID, on some GPU.
  bool names(pid_t pid) const;
  /// Why the job of `pids` cannot be checkpointed, if it is on an unusable GPU or may be.
  std::vector<Blocker> objections_to(const std::vector<pid_t>& pids) const;
  /// A blocker per GPU that has less free than the sum of `needs` on it, and their margins.
  std::vector<Blocker> shortages(const std::vector<GpuUse>& needs) const;
  /// As it would be once that memory is free.
  Inventory without(const std::vector<GpuUse>& uses) const;

  std::string driver_version;
  std::vector<Gpu> gpus;
  std::vector<UnusableGpu> unusable;
};

/// The file from which the process has loaded the CUDA driver library, if it has.
std::optional<std::string> cuda_library_of(pid_t pid);

}  // namespace ckpt
