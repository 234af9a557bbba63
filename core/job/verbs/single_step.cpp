#include "core/job/verbs/single_step.h"

#include <fmt/core.h>

#include "core/gpu/device_users.h"
#include "core/gpu/hidden_use.h"
#include "core/gpu/host_memory.h"
#include "core/gpu/sharing.h"
#include "core/job/preflight/gpu_needs.h"
#include "core/job/preflight/survey.h"
#include "core/job/verbs/circle.h"

namespace ckpt {
namespace {

// Without a CUDA process if the agent cannot get in, as when CRIU is tracing the process.
Survey survey_process(const Context& context, pid_t pid) {
  Survey survey = survey_tree(pid);
  survey.processes.resize(1);
  if (!context.privileges.trace || tracer_of(pid) != 0) return survey;
  const auto inventory = context.gpus.inventory_in_background();
  if (const auto found = as_cuda_process(context.gpus, survey.processes[0], {}, inventory,
                                         context.cancellation())) {
    survey.cuda = {found->first};
    survey.inventory = inventory.get();
  }
  return survey;
}

void refuse_fatal_host_memory(const Context& context, pid_t pid) {
  if (!context.privileges.trace || !may_have_fatal_host_memory(pid)) return;
  const JobLock lock({pid});
  Blockers blockers;
  for (const CudaProcess& process : survey_process(context, pid).cuda)
    blockers.add(fatal_host_memory(pid, process.driver_thread));
  blockers.throw_if_any();
}

// Without its tracker, no step could bring such a process back.
void refuse_if_hopeless(const Context& context, pid_t pid) {
  const EngineResidue residue =
      context.privileges.trace ? context.engines.residue_in(pid) : EngineResidue();
  if (!residue.is_external && !residue.is_gated) return;
  throw Error(Outcome::kRefused,
              residue.is_external ? "ckpt has put the process's GPU state on disk"
                                  : "ckpt's device engine has suspended the process",
              fmt::format("Run `ckpt resume --pid {}`.", pid), ErrorId::kWrongState);
}

// Other ckpt commands keep off those GPUs for as long as the locks live.
std::vector<HostLock> reserve_room(const Context& context, ProcessId id,
                                   const EngineResidue& residue, const GpuMap& map) {
  if (!context.privileges.trace) return {};
  const GpuWait wait{{}, context.cancellation()};
  std::optional<std::vector<GpuUse>> known = noted_gpu_needs(id);
  const Journal journal = context.journals.find(id.pid).value_or(Journal());
  for (const CudaProcess& process : journal.cuda) {
    if (process.id == id) known = process.memory;
  }
  if (known) return reserve_gpu_room(context.gpus, moved(*known, map), wait);
  if (residue.image_bytes == 0) return {};

  // CRIU has restored it, and its images outlast a failure. So only a hopeless try is refused.
  return reserve_gpu_room(context.gpus, least_gpu_needs(context, id.pid, map), wait);
}

void disarm_after(GpuEngine& engine, const std::function<void()>& step) {
  try {
    step();
  } catch (const Error&) {
    engine.disarm();
    throw;
  }
  engine.disarm();
}

void checkpoint(const Context& context, pid_t pid) {
  Survey survey = survey_process(context, pid);
  if (survey.cuda.empty())
    return await_answer(context.gpus.checkpoint(pid), context.cancellation());
  note_gpu_needs(survey.cuda[0]);
  auto engine = context.engines.choose(
      EngineChoice::kAuto, {.processes = survey.cuda, .is_locked = true}, survey.inventory);
  Blockers blockers;
  blockers.add(context.engines.sharing_among(survey.cuda).blockers);
  blockers.add(job_files(survey.cuda, survey.inventory));
  blockers.add(imported_gpu_memory(context.gpus, {pid}));
  blockers.throw_if_any();
  context.engines.arm(engine, EngineChoice::kAuto, {}, survey.inventory);
  disarm_after(*engine, [&] { engine->checkpoint(nullptr); });
  narrow_shares(survey.inventory, context.gpus.inventory(), {image_bound_of(context, pid)},
                survey.cuda);
  note_gpu_needs(survey.cuda[0]);
}

void restore(const Context& context, pid_t pid, const GpuMap& map) {
  const EngineResidue residue =
      context.privileges.trace ? context.engines.residue_in(pid) : EngineResidue();
  const std::vector<HostLock> room =
      reserve_room(context, survey_tree(pid).processes[0], residue, map);
  Survey survey = residue.image_bytes > 0 ? survey_process(context, pid) : Survey();
  // Unarmed, an agent lets the driver copy for itself.
  if (survey.cuda.empty())
    return await_answer(context.gpus.restore(pid, map), context.cancellation());
  survey.cuda[0].memory.clear();
  const auto engine = context.engines.adopt({survey.cuda, map});
  disarm_after(*engine, [&] { engine->restore({{{}, context.cancellation()}}); });
}

void unlock(const Context& context, pid_t pid) {
  await_answer(context.gpus.unlock(pid), context.cancellation());
  if (!context.privileges.trace) return;
  forget_gpu_needs(survey_tree(pid).processes[0]);
  if (context.engines.residue_in(pid).lacks_preemption)
    context.engines.adopt({survey_process(context, pid).cuda})->unlock();
  const std::optional<Journal> journal = context.journals.find(pid);
  if (!journal || journal->state != JobState::kSuspended || journal->disposable) return;
  if (JobLock::is_held(journal->root)) return;
  const JobLock lock({journal->root});
  for (const CudaProcess& process : journal->cuda) {
    // A stopped process would not answer.
    const auto state = context.gpus.state(process.id.pid);
    if (!is_ready(state, std::chrono::seconds(1)) || state.get() != GpuState::kRunning) return;
  }
  context.journals.close(*journal, context.drafts);
}

void require_turn_of(DriverStep step, GpuState state, pid_t pid) {
  constexpr std::array kNeeds = {GpuState::kRunning, GpuState::kLocked, GpuState::kCheckpointed,
                                 GpuState::kLocked};
  const auto number = static_cast<std::size_t>(step);
  if (state == kNeeds.at(number)) return;
  throw Error(Outcome::kRefused,
              fmt::format("cannot {} process {}: it is {}", kDriverStepNames.at(number), pid,
                          to_string(state)),
              "The actions go in the order lock, checkpoint, restore, unlock.",
              ErrorId::kWrongState);
}

}  // namespace

GpuState driver_state_of(const Context& context, pid_t pid) {
  const ProcessId id = survey_tree(pid).processes[0];
  if (const auto state = await_answer(context.gpus.state(pid), context.cancellation()))
    return seeming_state_of(id, *state);
  throw Error(Outcome::kRefused, fmt::format("process {} does not use CUDA", pid),
              "Give the PID that nvidia-smi shows.", ErrorId::kWrongJob);
}

void take_step(const Context& context, DriverStep step, const StepOptions& options) {
  constexpr std::array kGoals = {GpuState::kLocked, GpuState::kCheckpointed, GpuState::kLocked,
                                 GpuState::kRunning};
  const pid_t pid = options.pid;
  std::optional<Circle> circle = Circle::around(context, pid);
  const GpuState state = driver_state_of(context, pid);
  require_turn_of(step, state, pid);
  // Without a closed gate, lifting the lock would let it wait for a rank that is still locked.
  if (step == DriverStep::kCheckpoint && !context.engines.residue_in(pid).is_gated) circle.reset();
  if (circle) return circle->move(state, kGoals.at(static_cast<std::size_t>(step)), options);
  refuse_if_hopeless(context, pid);
  switch (step) {
    case DriverStep::kLock:
      refuse_fatal_host_memory(context, pid);
      return await_answer(context.gpus.lock(pid, options.lock_timeout), context.cancellation());
    case DriverStep::kCheckpoint:
      return checkpoint(context, pid);
    case DriverStep::kRestore:
      return restore(context, pid, options.map);
    case DriverStep::kUnlock:
      return unlock(context, pid);
  }
}

void toggle(const Context& context, const StepOptions& options) {
  if (std::optional<Circle> circle = Circle::around(context, options.pid)) {
    const GpuState state = driver_state_of(context, options.pid);
    if (state == GpuState::kCheckpointed) return circle->move(state, GpuState::kRunning, options);
    require_turn_of(DriverStep::kLock, state, options.pid);
    return circle->move(state, GpuState::kCheckpointed, options);
  }
  if (driver_state_of(context, options.pid) == GpuState::kCheckpointed) {
    take_step(context, DriverStep::kRestore, options);
    return take_step(context, DriverStep::kUnlock, options);
  }
  take_step(context, DriverStep::kLock, options);
  try {
    take_step(context, DriverStep::kCheckpoint, options);
  } catch (const Error&) {
    if (driver_state_of(context, options.pid) == GpuState::kLocked)
      take_step(context, DriverStep::kUnlock, options);
    throw;
  }
}

}  // namespace ckpt
