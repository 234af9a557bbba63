#include "core/job/pause.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/engine/self_test.h"
#include "core/gpu/sharing.h"
#include "core/job/way_back.h"

namespace ckpt {
namespace {

void note_fallback(const std::string& reason) {
  log::note("using the slower driver engine: " + reason);
}

}  // namespace

bool may_use_agent(const Context& context, const Survey& survey) {
  if (survey.cuda.empty() || context.settings.engine == Engine::kDriver) return false;
  if (context.settings.engine == Engine::kStream) return true;
  // A container can bring a libcuda of its own, which the self-test says nothing about.
  const Path tested = Driver::instance().library_path();
  for (const CudaProcess& process : survey.cuda) {
    const Path used = cuda_library_of(process.id.pid).value_or("");
    if (used.filename() == tested.filename()) continue;
    note_fallback(fmt::format("process {} uses {}, and ckpt can test only {}", process.id.pid,
                              used.string(), tested.string()));
    return false;
  }
  const std::optional<std::string> objection = objection_to_streaming(survey.inventory);
  if (objection) note_fallback(*objection);
  return !objection;
}

bool try_to_arm(const Context& context, GpuJob& gpu, const std::function<void()>& arm) {
  try {
    arm();
    return true;
  } catch (const Error& error) {
    if (context.settings.engine != Engine::kAuto) throw;
    note_fallback(error.what());
    gpu.disarm();
    return false;
  }
}

std::vector<StreamInfo> vacate_gpu(const Context& context, Survey& survey, Journal& journal,
                                   GpuJob& gpu, ChunkStore* store) {
  if (gpu.processes().empty()) return {};
  throw_if_interrupted();
  context.monitor().begin_phase("lock", "gpu");
  gpu.lock(context.settings.lock_timeout);
  survey.inventory = Inventory::take();
  look_again(survey);
  gpu.measure(survey.inventory);
  journal.cuda = survey.cuda = gpu.processes();
  Blockers blockers;
  blockers.add(imported_gpu_memory(survey.cuda, survey.inventory));
  check_way_back(survey, blockers);
  if (store == nullptr) check_room_in_ram(survey, "Raise the memory limit.", blockers);
  blockers.throw_if_any();
  journal.write();

  throw_if_interrupted();
  context.monitor().begin_phase("gpu_checkpoint", "gpu");
  gpu.checkpoint(store, throw_if_interrupted);

  std::vector<StreamInfo> streams;
  const std::vector<AgentStatus> agents = gpu.agent_statuses();
  for (std::size_t i = 0; i < agents.size(); ++i) {
    const pid_t pid = inner_id(gpu.processes()[i].id.pid);
    streams.push_back({StreamKind::kGpuImage, fmt::format("gpu-{}", pid), pid,
                       agents[i].diverted ? agents[i].image_bytes : 0});
  }
  gpu.disarm();
  return streams;
}

void run_or_roll_back(const Context& context, Journal& journal,
                      const std::function<void()>& steps) {
  try {
    journal.write();
    steps();
  } catch (...) {
    const Error cause = current_error();
    // Such a failure is itself one of bringing the job back.
    if (cause.outcome() == Outcome::kPaused) throw;
    log::detail(fmt::format("rolling back: {}", cause.what()));
    try {
      bring_back(context, journal, std::nullopt);
    } catch (...) {
      const Error second = as_paused(current_error(), journal);
      if (std::string_view(second.what()).find(cause.what()) != std::string_view::npos)
        throw Error(second);
      throw Error(second.outcome(), fmt::format("{}; {}", cause.what(), second.what()),
                  second.remedy());
    }
    throw cause.outcome() == Outcome::kRefused ? cause : cause.as(Outcome::kUndone);
  }
}

}  // namespace ckpt
