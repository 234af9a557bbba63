#pragma once

#include <sys/types.h>

#include <functional>
#include <future>
#include <map>
#include <optional>
#include <string_view>

#include "core/base/wait.h"
#include "core/gpu/driver_library.h"
#include "core/gpu/gpu_map.h"

namespace ckpt {

enum class GpuState { kRunning = 0, kLocked = 1, kCheckpointed = 2, kFailed = 3 };
std::string_view to_string(GpuState state);

/// The checkpoint calls of libcuda.so.1. Any of them can block for as long as the job's driver
/// thread does, so each runs on a thread of its own, after the earlier calls for that process. Its
/// future throws an Error that explains the driver's answer. Use a Driver from one thread.
class Driver {
 public:
  /// Loads the library on first use, and starts cuInit in the background.
  static Driver& instance();

  /// Nothing for a process that does not use CUDA, or is gone.
  std::shared_future<std::optional<GpuState>> state(pid_t pid);
  /// The thread that carries out the calls, as we name it; 0 if that is not one of the process's.
  std::shared_future<pid_t> driver_thread(pid_t pid);

  std::shared_future<void> lock(pid_t pid, Duration timeout);
  std::shared_future<void> checkpoint(pid_t pid);
  /// Without enough free GPU memory this loses the process for good: see reserve_gpu_room.
  std::shared_future<void> restore(pid_t pid, const GpuMap& map = {});
  std::shared_future<void> unlock(pid_t pid);

  /// The file that libcuda.so.1 resolved to.
  std::string library_path() const;

 private:
  Driver();
  template <typename Call>
  auto after_earlier_calls(pid_t pid, Call call);
  template <typename Arguments>
  void call(const char* function, pid_t pid, Arguments arguments) const;
  std::shared_future<void> change_state(const char* function, pid_t pid, std::uint32_t timeout_ms);
  void check(int status, std::string_view function, pid_t pid) const;

  DriverLibrary library_;
  std::shared_future<int> initialized_;
  std::map<pid_t, std::function<void()>> wait_for_last_call_;
};

/// Waits for the answer to a question that changes nothing, and so may be given up.
template <typename Result>
Result await_answer(const std::shared_future<Result>& answer) {
  WaitNotice notice("the driver to answer (it cannot while the job is stopped)");
  while (!is_ready(answer, kPollInterval)) {
    throw_if_interrupted();
    notice.tick();
  }
  return answer.get();
}

Error death_of(pid_t pid);

/// Whether the process has the CUDA driver library loaded, and from which file.
std::optional<std::string> cuda_library_of(pid_t pid);

}  // namespace ckpt
