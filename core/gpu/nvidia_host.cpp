#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>

#include "core/gpu/driver_library.h"
#include "core/gpu/gpu_host.h"
#include "core/gpu/imported_memory.h"
#include "core/gpu/nvml.h"
#include "core/os/procfs.h"

namespace ckpt {
namespace {

// CUresult values
constexpr int kOutOfMemory = 2;
constexpr int kNotInitialized = 3;
constexpr int kNoDevice = 100;
constexpr int kOperatingSystem = 304;
constexpr int kNotReady = 600;
constexpr int kNotSupported = 801;

// All four calls take 64 bytes of arguments, zero except for Lock's timeout and Restore's map.
struct alignas(8) LockArguments {
  std::uint32_t timeout_ms = 0;
  std::array<std::uint32_t, 15> reserved{};
};

struct RestoreArguments {
  const std::array<Uuid, 2>* pairs = nullptr;
  std::uint32_t pair_count = 0;
  std::array<std::uint32_t, 13> reserved{};
};
static_assert(sizeof(LockArguments) == 64 && sizeof(RestoreArguments) == 64);

bool has_died(pid_t pid) {
  const std::optional<ProcessStatus> process = process_status(pid);
  return !process || !is_viable(process->id);
}

void check(const DriverLibrary& cuda, int status, std::string_view function, pid_t pid) {
  if (status == 0) return;
  if (has_died(pid)) throw death_of(pid);
  if (function == "Lock" && status == kNotReady) throw lock_timeout_of(pid);
  if (function == "Lock" && status == kNotSupported) {
    throw Error(
        Outcome::kRefused,
        fmt::format(
            "the driver will not lock process {} (801), as happens once a job has used a profiler",
            pid),
        "Run the job without torch.profiler, Nsight or other CUPTI tools. Stopping them is not "
        "enough.",
        ErrorId::kUndumpable);
  }
  if (function == "Checkpoint" && status == kNotSupported) {
    throw Error(Outcome::kUndone,
                fmt::format("process {} holds managed (UVM) memory, or GPU memory that it shares "
                            "with another process, which the driver cannot checkpoint",
                            pid),
                "Start the job anew with `ckpt run --track`. If it has __managed__ variables or a "
                "managed pool, have it use cudaMallocManaged instead.",
                ErrorId::kGpuMemoryShared);
  }
  const char* name = "unknown error";
  cuda.call("cuGetErrorName", status, &name);
  const std::string message = fmt::format("the driver's {} of process {} failed: {} ({})", function,
                                          pid, name != nullptr ? name : "unknown error", status);
  if (function == "Restore" && (status == kOutOfMemory || status == kOperatingSystem)) {
    throw Error(Outcome::kDied, message + "; the driver does not let it be tried again",
                "End the job, make room on the GPU, and restore it from a snapshot.",
                ErrorId::kJobDied);
  }
  throw Error(Outcome::kUndone, message, "Look for the driver's reason in dmesg (NVRM, Xid).",
              ErrorId::kDriverFailed);
}

template <typename Arguments>
void change_state(const DriverLibrary& cuda, const char* function, pid_t pid, Arguments arguments) {
  const std::string symbol = fmt::format("cuCheckpointProcess{}", function);
  check(cuda, cuda.call(symbol.c_str(), pid, &arguments), function, pid);
}

class NvidiaHost final : public GpuHost {
  template <typename Call>
  auto after_earlier_calls(pid_t pid, const Call& call) {
    load();
    auto result = run_detached([cuda = *cuda_, initialized = initialized_, call,
                                wait = wait_for_last_call_[pid]]() mutable {
      if (wait) std::exchange(wait, nullptr)();
      if (const int status = initialized.get()) {
        throw Error(Outcome::kRefused,
                    status == kNoDevice ? "the NVIDIA driver finds no GPU"
                                        : fmt::format("cuInit failed with error {}", status),
                    "Check that nvidia-smi works here, and that ckpt can open /dev/nvidia*.",
                    ErrorId::kDriverFailed);
      }
      return call(cuda);
    });
    wait_for_last_call_[pid] = [result] { result.wait(); };
    return result;
  }

 public:
  void load() override {
    if (cuda_) return;
    const DriverLibrary cuda("libcuda.so.1");
    cuda.address_of("cuCheckpointProcessLock");
    initialized_ = run_detached([cuda] { return cuda.call("cuInit", 0U); });
    cuda_ = cuda;
  }

  std::optional<std::string> library_of(pid_t pid) override { return cuda_library_of(pid); }
  Inventory inventory() override { return read_inventory(); }
  std::map<pid_t, std::uint64_t> imported_bytes(const std::vector<pid_t>& pids) override {
    return imported_gpu_bytes(pids);
  }

  std::shared_future<std::optional<GpuState>> state(pid_t pid) override {
    return after_earlier_calls(pid, [pid](const DriverLibrary& cuda) -> std::optional<GpuState> {
      int state = 0;
      const int status = cuda.call("cuCheckpointProcessGetState", pid, &state);
      if (status == kNotInitialized || (status != 0 && has_died(pid))) return std::nullopt;
      check(cuda, status, "GetState", pid);
      if (state >= 0 && state <= static_cast<int>(GpuState::kRestoring))
        return static_cast<GpuState>(state);
      throw Error(Outcome::kRefused,
                  fmt::format("the driver has process {} in the state {}, which ckpt does not know",
                              pid, state),
                  "Let the tool that put it there finish, or upgrade ckpt.",
                  ErrorId::kDriverFailed);
    });
  }

  std::shared_future<pid_t> driver_thread(pid_t pid) override {
    return after_earlier_calls(pid, [pid](const DriverLibrary& cuda) {
      pid_t thread = 0;
      check(cuda, cuda.call("cuCheckpointProcessGetRestoreThreadId", pid, &thread),
            "GetRestoreThreadId", pid);
      // In another PID namespace the process knows its threads by other numbers.
      const std::vector<pid_t> threads = threads_of(pid);
      const bool as_we_do = std::find(threads.begin(), threads.end(), thread) != threads.end();
      return as_we_do ? thread : thread_by_inner_id(pid, thread);
    });
  }

  std::shared_future<void> lock(pid_t pid, Duration timeout) override {
    return step("Lock", pid, {static_cast<std::uint32_t>(timeout.count())});
  }
  std::shared_future<void> checkpoint(pid_t pid) override { return step("Checkpoint", pid, {}); }
  std::shared_future<void> unlock(pid_t pid) override { return step("Unlock", pid, {}); }

  std::shared_future<void> restore(pid_t pid, const GpuMap& map) override {
    std::vector<std::array<Uuid, 2>> pairs;
    for (const GpuMove& move : map) pairs.push_back({parse_uuid(move.from), parse_uuid(move.to)});
    return after_earlier_calls(pid, [pid, pairs](const DriverLibrary& cuda) {
      change_state(cuda, "Restore", pid,
                   RestoreArguments{pairs.empty() ? nullptr : pairs.data(),
                                    static_cast<std::uint32_t>(pairs.size())});
    });
  }

 private:
  std::shared_future<void> step(const char* function, pid_t pid, LockArguments arguments) {
    return after_earlier_calls(
        pid, [=](const DriverLibrary& cuda) { change_state(cuda, function, pid, arguments); });
  }

  std::optional<DriverLibrary> cuda_;
  std::shared_future<int> initialized_;
  std::map<pid_t, std::function<void()>> wait_for_last_call_;
};

}  // namespace

std::shared_ptr<GpuHost> nvidia_host() { return std::make_shared<NvidiaHost>(); }

}  // namespace ckpt
