#include "core/job/preflight/save_checks.h"

#include <fmt/core.h>

#include "core/gpu/device_users.h"
#include "core/job/preflight/host_checks.h"

namespace ckpt {
namespace {

// Checkpoint closes the GPU's devices, but only in a process that runs CUDA itself.
void check_gpu_devices(const Survey& survey, Blockers& blockers) {
  for (const ProcessId& id : survey.processes) {
    if (!survey.cuda_is_known || survey.is_cuda(id) || holds_useless_devices(survey, id)) continue;
    if (const std::optional<std::string> device = gpu_device_held_by(id.pid)) {
      blockers.add({id.pid,
                    fmt::format("process {} has {} open without using CUDA", id.pid, *device),
                    "Have it call nvmlShutdown, perhaps from --before; or have it call cuInit, so "
                    "that the driver checkpoints it too.",
                    ErrorId::kUndumpable});
    }
  }
}

}  // namespace

bool holds_useless_devices(const Survey& survey, ProcessId id) {
  return !survey.is_cuda(id) && is_forked_worker(id.pid, survey.cuda, survey.inventory);
}

void check_job(const Context& context, Survey& survey, Blockers& blockers) {
  const EngineChoice engine = context.tuning.engine;
  context.criu.find_in_background();
  survey_gpu_use(context, survey, blockers);
  survey.resources = survey_resources(survey.pids());
  check_for_save(survey.resources, context.privileges, blockers);
  check_gpu_devices(survey, blockers);
  check_room_for_buffers(context, survey, blockers);
  check_shelter(survey.processes.at(0).pid, blockers);
  if (engine == EngineChoice::kDevice && !survey.cuda.empty() && survey.sharing.tracked.empty())
    blockers.add(untracked_job(survey.cuda[0].id.pid));
  if ((engine == EngineChoice::kStream || engine == EngineChoice::kDriver) &&
      !survey.sharing.partners.empty())
    blockers.add(needs_device_engine(*survey.sharing.partners.begin()));
  if (engine == EngineChoice::kDriver)
    check_room_in_ram(context, survey, kUseStreamEngine, blockers);
  blockers.attempt([&] {
    context.criu.version();
    if (survey.resources.sockets.has_internet_sockets) context.criu.check_dumps_sockets();
  });
}

}  // namespace ckpt
