#include "core/engine/driver_engine.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/engine/device/preemption_repair.h"
#include "core/gpu/device_users.h"
#include "core/os/host.h"

namespace ckpt {

void DriverEngine::place_near(const Inventory& inventory) {
  cpu_set_t near_any{};
  for (const CudaProcess& process : job_.processes) {
    cpu_set_t& near = near_cpus_[process.stream] = {};
    for (const GpuUse& use : moved(process.memory, job_.map)) {
      const Gpu* gpu = inventory.find(use.uuid);
      const auto cpus = gpu != nullptr ? cpus_near_device(gpu->bus_id) : std::nullopt;
      if (cpus) CPU_OR(&near, &near, &*cpus);
    }
    CPU_OR(&near_any, &near_any, &near);
  }
  pipeline_.confine_to(near_any);
}

cpu_set_t DriverEngine::cpus_near(const CudaProcess& process) const {
  return near_cpus_.contains(process.stream) ? near_cpus_.at(process.stream) : cpu_set_t();
}

void DriverEngine::lock(Duration timeout) {
  call_each(
      job_.processes, "let the job's GPU work finish",
      [&] { pipeline_.cancellation().throw_if_requested(); },
      [&](pid_t pid) { return host_.lock(pid, timeout); });
}

std::vector<StreamInfo> DriverEngine::checkpoint(const Tick& tick) {
  call_each(job_.processes, "copy from the GPU", tick,
            [&](pid_t pid) { return host_.checkpoint(pid); });
  std::vector<StreamInfo> streams;
  for (const CudaProcess& process : job_.processes) {
    const pid_t pid = inner_id(process.id.pid);
    streams.push_back({StreamKind::kGpuImage, fmt::format("gpu-{}", pid), pid});
  }
  return streams;
}

std::vector<HostLock> DriverEngine::reserve_room(const std::vector<CudaProcess>& checkpointed,
                                                 const GpuWait& wait) {
  return reserve_gpu_room(host_, moved(memory_of(checkpointed), job_.map), wait);
}

void DriverEngine::restore(const RestoreOptions& options) {
  const std::vector<CudaProcess> absent = in_state(living(), GpuState::kCheckpointed, options.tick);
  if (absent.empty()) return;
  const std::vector<HostLock> room = reserve_room(absent, options.wait);
  if (options.tick) options.tick();
  for (const CudaProcess& process : absent) reopen_nvml_devices(process);
  if (options.before_driver) options.before_driver();
  call_each(absent, "copy to the GPU", options.tick,
            [&](pid_t pid) { return host_.restore(pid, job_.map); });
}

void DriverEngine::unlock() {
  call_each(in_state(living(), GpuState::kLocked, nullptr), "unlock the job", nullptr,
            [&](pid_t pid) { return host_.unlock(pid); });
  for (const CudaProcess& process : living()) repair_preemption_of_running(process, job_.tolerance);
}

void DriverEngine::expect_state(GpuState state) {
  const std::vector<CudaProcess> found = in_state(living(), state, nullptr);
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

std::vector<CudaProcess> DriverEngine::living() const {
  std::vector<CudaProcess> alive = job_.processes;
  std::erase_if(alive, [](const CudaProcess& process) { return !is_viable(process.id); });
  return alive;
}

template <typename Result>
void DriverEngine::await(const std::vector<std::shared_future<Result>>& calls, const char* what,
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

std::vector<CudaProcess> DriverEngine::in_state(const std::vector<CudaProcess>& among,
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

void DriverEngine::call_each(const std::vector<CudaProcess>& processes, const char* what,
                             const Tick& tick,
                             const std::function<std::shared_future<void>(pid_t)>& call) {
  std::vector<std::shared_future<void>> calls;
  calls.reserve(processes.size());
  for (const CudaProcess& process : processes) calls.push_back(call(process.id.pid));
  await(calls, what, tick);
}

}  // namespace ckpt
