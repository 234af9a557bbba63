#include "core/engine/device/preemption_repair.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/base/log.h"
#include "core/base/wait.h"

namespace ckpt {
namespace {

using tracker::Command;
using tracker::PreemptionState;

Blocker no_preemption(pid_t pid, std::string message, Blocker::Weight weight) {
  return {pid, std::move(message),
          "Without that, a long kernel ends the process with Xid 109 if another one uses its GPU. "
          "It is safe only with a GPU to itself.",
          ErrorId::kNoPreemption, weight};
}

}  // namespace

std::optional<Blocker> repair_preemption(TrackerLink& link, pid_t pid, bool has_company) {
  const tracker::Status status = link.status();
  if (status.preemption == PreemptionState::kSettled) return std::nullopt;
  // A tracker in a snapshot may be too old to report. It repairs only GPUs on which it has memory,
  // and its release let a process that is alone run without.
  const bool is_optional = status.preemption == PreemptionState::kUnreported && !has_company;
  const auto has_memory = [](const tracker::GpuStatus& gpu) { return gpu.tracked_bytes > 0; };
  if (is_optional && std::ranges::none_of(status.gpus, has_memory)) return std::nullopt;
  const tracker::Reply reply =
      link.call({Command::kRestorePreemption}, {}, tracker::kCannotPreempt).reply;
  if (reply.code == 0) return std::nullopt;
  return no_preemption(
      pid,
      fmt::format("the GPU cannot interrupt the kernels of process {}, and the repair failed at {}",
                  pid, failed_call(reply)),
      is_optional ? Blocker::Weight::kWarns : Blocker::Weight::kDiffers);
}

void repair_preemption_of_running(const CudaProcess& process, const Tolerance& tolerance) {
  std::optional<TrackerLink> link = TrackerLink::find(process);
  if (!link || link->status().is_paused != 0 || link->status().preemption != PreemptionState::kLost)
    return;
  // A call under way may be waiting for one that the gate blocks, so the gate opens in between.
  tracker::Request pause{.command = Command::kPause, .milliseconds = 250};
  for (WaitNotice notice("the job's CUDA calls to return");
       link->call(pause, {}, tracker::kTimedOut).reply.code != 0; notice.tick()) {
    pause.milliseconds = std::min(2 * pause.milliseconds, 60'000U);
  }
  Blockers blockers({}, tolerance);
  if (const auto failure = repair_preemption(*link, process.id.pid, true)) blockers.add(*failure);
  blockers.throw_if_any();
  link->call({Command::kResume});
  link->end_session(true);
}

Blocker unrepairable_preemption(pid_t pid) {
  return no_preemption(
      pid,
      fmt::format("after a restore, the GPU could not interrupt the kernels of "
                  "process {}: the tracker does not know how this driver set that up",
                  pid),
      Blocker::Weight::kDiffers);
}

}  // namespace ckpt
