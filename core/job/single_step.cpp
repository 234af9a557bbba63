#include "core/job/single_step.h"

#include <fmt/core.h>
#include <linux/capability.h>

#include "core/gpu/device_users.h"
#include "core/gpu/sharing.h"
#include "core/job/pause.h"
#include "core/os/host.h"

namespace ckpt {

namespace {

// Without a CUDA process if the agent cannot get in, as when CRIU is tracing the process.
Survey survey_process(pid_t pid) {
  Survey survey = survey_tree(pid);
  survey.processes.resize(1);
  if (!has_capability(CAP_SYS_PTRACE) || tracer_of(pid) != 0) return survey;
  const auto inventory = run_detached(Inventory::take);
  if (const auto found = as_cuda_process(survey.processes[0], {}, inventory)) {
    survey.cuda = {found->first};
    survey.inventory = inventory.get();
  }
  return survey;
}

void refuse_if_hopeless(pid_t pid, const AgentStatus& agent) {
  if (agent.diverted) {
    throw Error(Outcome::kRefused, "ckpt has put the process's GPU state on disk",
                fmt::format("Run `ckpt resume --pid {}`.", pid));
  }
  if (agent.image_bytes == 0) return;
  // Nobody noted which GPUs it had, or how much of them; an image is a little bigger than that.
  const std::uint64_t needed = agent.image_bytes - agent.image_bytes / 64;
  std::uint64_t free_bytes = 0;
  for (const Gpu& gpu : Inventory::take().gpus) free_bytes += gpu.free_bytes;
  if (free_bytes >= needed) return;
  throw Error(Outcome::kRefused,
              fmt::format("{} of GPU memory is free, and the process needs {}",
                          format_size(free_bytes), format_size(needed)),
              "Free some, and try again.");
}

void disarm_after(GpuJob& gpu, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error&) {
    gpu.disarm();
    throw;
  }
  gpu.disarm();
}

}  // namespace

void checkpoint_in_place(const Context& context, pid_t pid) {
  const Survey survey = survey_process(pid);
  if (auto shared = imported_gpu_memory(survey.cuda, survey.inventory); !shared.empty())
    throw Error(std::move(shared));
  if (!may_use_agent(context, survey)) return await_answer(Driver::instance().checkpoint(pid));
  GpuJob gpu(context.pipeline, survey.cuda);
  gpu.place_near(survey.inventory);
  try_to_arm(context, gpu, [&] { gpu.arm_for_ram(false); });
  disarm_after(gpu, [&] { gpu.checkpoint(nullptr, nullptr); });
}

void restore_in_place(const Context& context, pid_t pid, const GpuMap& map) {
  const std::optional<AgentLink> agent =
      has_capability(CAP_SYS_PTRACE) ? AgentLink::find(pid) : std::nullopt;
  const AgentStatus status = agent ? agent->status() : AgentStatus();
  refuse_if_hopeless(pid, status);
  Survey survey = status.image_bytes > 0 ? survey_process(pid) : Survey();
  // Unarmed, an agent lets the driver copy for itself.
  if (survey.cuda.empty()) return await_answer(Driver::instance().restore(pid, map));
  survey.cuda[0].memory.clear();
  GpuJob gpu(context.pipeline, survey.cuda, map);
  disarm_after(gpu, [&] { gpu.restore(Duration(0), nullptr, nullptr); });
}

void unlock_in_place(const Context& context, pid_t pid) {
  await_answer(Driver::instance().unlock(pid));
  if (!has_capability(CAP_SYS_PTRACE)) return;
  const std::optional<Journal> journal = Journal::find(pid);
  if (!journal || journal->step != Journal::Step::kSuspended || journal->disposable) return;
  if (JobLock::is_held(journal->root)) return;
  const JobLock lock({journal->root});
  for (const CudaProcess& process : journal->cuda) {
    // A stopped process would not answer.
    const auto state = Driver::instance().state(process.id.pid);
    if (!is_ready(state, std::chrono::seconds(1)) || state.get() != GpuState::kRunning) return;
  }
  journal->close(context.storage);
}

}  // namespace ckpt
