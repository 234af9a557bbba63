#include "core/engine/driver_cycle.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/gpu/device_users.h"
#include "core/os/host.h"

namespace ckpt {

void DriverCycle::lock(const std::vector<CudaProcess>& processes, Duration timeout,
                       const Tick& tick) {
  call_each(processes, "let the job's GPU work finish", tick,
            [&](pid_t pid) { return host_.lock(pid, timeout); });
}

std::vector<StreamInfo> DriverCycle::checkpoint(const Tick& tick) {
  call_each(job_.processes, "copy from the GPU", tick,
            [&](pid_t pid) { return host_.checkpoint(pid); });
  return image_streams_of(job_);
}

void DriverCycle::restore(const RestoreHooks& hooks) {
  const std::vector<CudaProcess> absent =
      in_state(job_.living(), GpuState::kCheckpointed, hooks.tick);
  if (absent.empty()) return;
  hooks.reserve_room(absent);
  if (hooks.tick) hooks.tick();
  for (const CudaProcess& process : absent) reopen_nvml_devices(process);
  if (hooks.before_driver) hooks.before_driver();
  call_each(absent, "copy to the GPU", hooks.tick,
            [&](pid_t pid) { return host_.restore(pid, job_.map); });
}

void DriverCycle::unlock(const std::vector<CudaProcess>& locked, const Tick& tick) {
  call_each(locked, "unlock the job", tick, [&](pid_t pid) { return host_.unlock(pid); });
}

void DriverCycle::expect_state(GpuState state) {
  const std::vector<CudaProcess> found = in_state(job_.living(), state, nullptr);
  for (const CudaProcess& process : job_.processes) {
    if (std::ranges::find(found, process.id, &CudaProcess::id) != found.end()) continue;
    if (!is_viable(process.id)) throw death_of(process.id.pid);
    const std::optional<GpuState> actual = host_.state(process.id.pid).get();
    if (actual && actual != GpuState::kFailed) {
      throw Error(
          Outcome::kUndone,
          fmt::format("another tool has left process {} {}", process.id.pid, to_string(*actual)),
          "Let that tool finish.", ErrorId::kJobUnfinished);
    }
    throw Error(Outcome::kDied,
                fmt::format("the driver has lost the GPU state of process {}", process.id.pid),
                "Look for the driver's reason in dmesg, and restore the job from a snapshot.",
                ErrorId::kJobDied);
  }
}

template <typename Result>
void DriverCycle::await(const std::vector<std::shared_future<Result>>& calls, const char* what,
                        const Tick& tick) {
  WaitNotice notice(fmt::format("the driver to {} (it cannot while the job is stopped)", what));
  const Clock::time_point start = Clock::now();
  for (const auto& call : calls) {
    while (!is_ready(call, kPollInterval)) {
      if (tick) tick();
      notice.tick(pipeline_.monitor().gauges().plain_bytes);
    }
  }
  if (!calls.empty()) pipeline_.monitor().trace().span(Stage::kGpu, what, start);
  // Only now, so that no call is under way when one's failure is acted on.
  for (const auto& call : calls) call.get();
}

std::vector<CudaProcess> DriverCycle::in_state(const std::vector<CudaProcess>& among,
                                               GpuState state, const Tick& tick) {
  std::vector<std::shared_future<std::optional<GpuState>>> states;
  states.reserve(among.size());
  for (const CudaProcess& process : among) states.push_back(host_.state(process.id.pid));
  await(states, "answer", tick);
  std::vector<CudaProcess> found;
  for (std::size_t i = 0; i < among.size(); ++i) {
    if (states[i].get() == state) found.push_back(among[i]);
  }
  return found;
}

void DriverCycle::call_each(const std::vector<CudaProcess>& processes, const char* what,
                            const Tick& tick,
                            const std::function<std::shared_future<void>(pid_t)>& call) {
  std::vector<std::shared_future<void>> calls;
  calls.reserve(processes.size());
  for (const CudaProcess& process : processes) calls.push_back(call(process.id.pid));
  await(calls, what, tick);
}

}  // namespace ckpt
