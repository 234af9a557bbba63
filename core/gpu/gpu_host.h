#pragma once

#include <sys/types.h>

#include <future>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "core/base/wait.h"
#include "core/gpu/gpu_map.h"

namespace ckpt {

/// By the driver's numbers. From driver 615 on, another tool can keep a process in the last two.
enum class GpuState { kRunning, kLocked, kCheckpointed, kFailed, kCheckpointing, kRestoring };
std::string_view to_string(GpuState state);

/// This host's GPUs and their driver. A checkpoint call can block for as long as the job's driver
/// thread does, so each runs on a thread of its own, after the earlier calls for that process. Its
/// future throws an Error that explains the driver's answer. Make those calls from one thread; any
/// may ask for the inventory. It must be owned by a shared_ptr, since blocked calls keep it alive.
class GpuHost : public std::enable_shared_from_this<GpuHost> {
 public:
  virtual ~GpuHost() = default;

  /// Loads the driver, or refuses, and lets it start up in the background. The first checkpoint
  /// call does so too.
  virtual void load() = 0;
  /// The file from which the process has loaded the CUDA driver library, if it has.
  virtual std::optional<std::string> library_of(pid_t pid) = 0;
  virtual Inventory inventory() = 0;
  std::shared_future<Inventory> inventory_in_background();
  /// The bytes of other processes' GPU memory that each of `pids` has opened, if any.
  virtual std::map<pid_t, std::uint64_t> imported_bytes(const std::vector<pid_t>& pids) = 0;

  /// Nothing for a process that does not use CUDA, or is gone.
  virtual std::shared_future<std::optional<GpuState>> state(pid_t pid) = 0;
  /// The thread that carries out the calls, as we name it; 0 if that is not one of the process's.
  virtual std::shared_future<pid_t> driver_thread(pid_t pid) = 0;
  virtual std::shared_future<void> lock(pid_t pid, Duration timeout) = 0;
  virtual std::shared_future<void> checkpoint(pid_t pid) = 0;
  /// Without enough free GPU memory this loses the process for good: see reserve_gpu_room.
  virtual std::shared_future<void> restore(pid_t pid, const GpuMap& map) = 0;
  virtual std::shared_future<void> unlock(pid_t pid) = 0;
};

/// NVIDIA's libcuda.so.1 and NVML, each loaded when it is first needed.
std::shared_ptr<GpuHost> nvidia_host();

/// Waits for the answer to a question that changes nothing, and so may be given up.
template <typename Result>
Result await_answer(const std::shared_future<Result>& answer, const Cancellation& cancellation) {
  poll_until([&] { return is_ready(answer, kPollInterval); },
             "the driver to answer (it cannot while the job is stopped)", cancellation,
             Duration(0));
  return answer.get();
}

Error death_of(pid_t pid);
/// What a Lock throws when the job's GPU work outlasts its timeout.
Error lock_timeout_of(pid_t pid);

}  // namespace ckpt
