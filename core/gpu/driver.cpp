#include "core/gpu/driver.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/base/wait.h"
#include "core/os/remote_memory.h"

namespace ckpt {
namespace {

// CUresult values
constexpr int kOutOfMemory = 2;
constexpr int kNotInitialized = 3;
constexpr int kOperatingSystem = 304;
constexpr int kNotReady = 600;
constexpr int kNotSupported = 801;

// All four calls take 64 bytes of arguments, zero except for Lock's timeout and Restore's map.
struct alignas(8) LockArguments {
  std::uint32_t timeout_ms = 0;
  std::array<std::uint32_t, 15> reserved{};
};

using Uuid = std::array<std::uint8_t, 16>;

struct RestoreArguments {
  const std::array<Uuid, 2>* pairs = nullptr;
  std::uint32_t pair_count = 0;
  std::array<std::uint32_t, 13> reserved{};
};
static_assert(sizeof(LockArguments) == 64 && sizeof(RestoreArguments) == 64);

Uuid parse_uuid(const std::string& text) {
  std::string digits = text.substr(text.starts_with("GPU-") ? 4 : 0);
  std::erase(digits, '-');
  Uuid uuid{};
  if (digits.size() != 2 * uuid.size() ||
      digits.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos) {
    throw Error(Outcome::kUsage, text + " is not a GPU's UUID", "See `nvidia-smi -L`.");
  }
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    uuid[i] = static_cast<std::uint8_t>(leading_number(digits.substr(2 * i, 2), 16).value_or(0));
  }
  return uuid;
}

bool has_died(pid_t pid) {
  const std::optional<ProcessStatus> process = process_status(pid);
  return !process || !is_viable(process->id);
}

}  // namespace

Error death_of(pid_t pid) {
  return {Outcome::kDied, fmt::format("process {} of the job has died", pid),
          "Look for the reason in the job's log and in dmesg, and restore it from a snapshot."};
}

std::string_view to_string(GpuState state) {
  constexpr std::array kNames = {"running", "locked", "checkpointed", "failed"};
  return kNames.at(static_cast<std::size_t>(state));
}

Driver& Driver::instance() {
  // Never destroyed: a call that is blocked in the driver may outlive main().
  static auto* const kInstance = new Driver();
  return *kInstance;
}

Driver::Driver() : library_("libcuda.so.1") {
  library_.address_of("cuCheckpointProcessLock");
  initialized_ = run_detached([this] { return library_.call("cuInit", 0U); });
}

template <typename Call>
auto Driver::after_earlier_calls(pid_t pid, Call call) {
  auto result = run_detached([this, call, wait = wait_for_last_call_[pid]]() mutable {
    if (wait) std::exchange(wait, nullptr)();
    if (const int status = initialized_.get()) {
      throw Error(Outcome::kRefused, fmt::format("cuInit failed with error {}", status),
                  "Check that nvidia-smi works here, and that ckpt can open /dev/nvidia*.");
    }
    return call();
  });
  wait_for_last_call_[pid] = [result] { result.wait(); };
  return result;
}

std::shared_future<std::optional<GpuState>> Driver::state(pid_t pid) {
  return after_earlier_calls(pid, [this, pid]() -> std::optional<GpuState> {
    int state = 0;
    const int status = library_.call("cuCheckpointProcessGetState", pid, &state);
    if (status == kNotInitialized || (status != 0 && has_died(pid))) return std::nullopt;
    check(status, "GetState", pid);
    return state >= 0 && state <= 3 ? static_cast<GpuState>(state) : GpuState::kFailed;
  });
}

std::shared_future<pid_t> Driver::driver_thread(pid_t pid) {
  return after_earlier_calls(pid, [this, pid] {
    pid_t thread = 0;
    check(library_.call("cuCheckpointProcessGetRestoreThreadId", pid, &thread),
          "GetRestoreThreadId", pid);
    // In another PID namespace the process knows its threads by other numbers.
    const std::vector<pid_t> threads = threads_of(pid);
    const bool as_we_do = std::find(threads.begin(), threads.end(), thread) != threads.end();
    return as_we_do ? thread : thread_by_inner_id(pid, thread);
  });
}

template <typename Arguments>
void Driver::call(const char* function, pid_t pid, Arguments arguments) const {
  const std::string symbol = fmt::format("cuCheckpointProcess{}", function);
  check(library_.call(symbol.c_str(), pid, &arguments), function, pid);
}

std::shared_future<void> Driver::change_state(const char* function, pid_t pid,
                                              std::uint32_t timeout_ms) {
  return after_earlier_calls(
      pid, [this, function, pid, timeout_ms] { call(function, pid, LockArguments{timeout_ms}); });
}

std::shared_future<void> Driver::lock(pid_t pid, Duration timeout) {
  return change_state("Lock", pid, static_cast<std::uint32_t>(timeout.count()));
}
std::shared_future<void> Driver::checkpoint(pid_t pid) {
  return change_state("Checkpoint", pid, 0);
}
std::shared_future<void> Driver::restore(pid_t pid, const GpuMap& map) {
  std::vector<std::array<Uuid, 2>> pairs;
  for (const GpuMove& move : map) pairs.push_back({parse_uuid(move.from), parse_uuid(move.to)});
  return after_earlier_calls(pid, [this, pid, pairs] {
    call("Restore", pid,
         RestoreArguments{pairs.empty() ? nullptr : pairs.data(),
                          static_cast<std::uint32_t>(pairs.size())});
  });
}
std::shared_future<void> Driver::unlock(pid_t pid) { return change_state("Unlock", pid, 0); }

void Driver::check(int status, std::string_view function, pid_t pid) const {
  if (status == 0) return;
  if (has_died(pid)) throw death_of(pid);
  if (function == "Lock" && status == kNotReady) {
    throw Error(Outcome::kUndone,
                fmt::format("GPU work of process {} did not finish within the lock timeout", pid),
                "Raise --lock-timeout, or wait until the kernel ends.");
  }
  if (function == "Checkpoint" && status == kNotSupported) {
    throw Error(Outcome::kUndone,
                fmt::format("process {} holds managed (UVM) memory, or GPU memory that it shares "
                            "with another process, which the driver cannot checkpoint",
                            pid),
                "Run the job without cudaMallocManaged and CUDA IPC.");
  }
  const char* name = "unknown error";
  library_.call("cuGetErrorName", status, &name);
  const std::string message = fmt::format("the driver's {} of process {} failed: {} ({})", function,
                                          pid, name != nullptr ? name : "unknown error", status);
  if (function == "Restore" && (status == kOutOfMemory || status == kOperatingSystem)) {
    throw Error(Outcome::kDied, message + "; the driver does not let it be tried again",
                "End the job, make room on the GPU, and restore it from a snapshot.");
  }
  throw Error(Outcome::kUndone, message, "Look for the driver's reason in dmesg (NVRM, Xid).");
}

std::string Driver::library_path() const { return cuda_library_of(::getpid()).value_or(""); }

std::optional<std::string> cuda_library_of(pid_t pid) {
  const std::vector<MemoryRegion> found = libraries_named(memory_map_of(pid), "libcuda.so");
  if (found.empty()) return std::nullopt;
  return found[0].path;
}

}  // namespace ckpt
