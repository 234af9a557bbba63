#include "core/job/verbs/circle.h"

#include <fmt/core.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/engine/device/tracked_sharing.h"
#include "core/gpu/device_users.h"
#include "core/job/preflight/gpu_needs.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/preflight/survey.h"

namespace ckpt {
namespace {

constexpr std::string_view kSeemingSuffix = ".seems";

Path seeming_note_of(ProcessId id) {
  return state_directory() / fmt::format("{}-{}{}", id.pid, id.start_time, kSeemingSuffix);
}

// It has the real state too, so that it lapses if another tool changes that.
std::string seeming_note(GpuState seeming, GpuState real) {
  return fmt::format("{} {}", to_string(seeming), to_string(real));
}

void note_seeming(ProcessId id, GpuState seeming, GpuState real) {
  if (seeming == real) return remove_tree(seeming_note_of(id));
  replace_text(seeming_note_of(id), seeming_note(seeming, real));
}

GpuState real_state_of(const Context& context, pid_t pid) {
  return await_answer(context.gpus.state(pid), context.cancellation()).value_or(GpuState::kFailed);
}

}  // namespace

GpuState seeming_state_of(ProcessId id, GpuState real) {
  const std::optional<std::string> note = read_text(seeming_note_of(id));
  for (const GpuState state : {GpuState::kRunning, GpuState::kLocked, GpuState::kCheckpointed}) {
    if (note == seeming_note(state, real)) return state;
  }
  return real;
}

Circle::Circle(const Context& context, std::vector<ProcessId> members, HostLock turn)
    : context_(context), members_(std::move(members)), turn_(std::move(turn)) {}

std::optional<Circle> Circle::around(const Context& context, pid_t pid) {
  // CRIU traces the process from its next step on, and no gate could be opened then.
  if (!context.privileges.trace || link_target(proc_path(::getppid(), "exe")).filename() == "criu")
    return std::nullopt;
  const std::set<pid_t> pids = tracked_circle_of(pid);
  if (pids.empty()) return std::nullopt;
  // A sandbox may have nowhere to keep locks, and the driver's own steps need none.
  log::if_fails(log::detail, [] { make_private_directory(state_directory()); });
  if (::access(state_directory().c_str(), W_OK) != 0) return std::nullopt;
  // First, since another call traces the members while it works.
  HostLock turn = HostLock::acquire(fmt::format("circle-{}{}", *pids.begin(), pid_namespace_tag()),
                                    "the call for another rank", context.cancellation());
  std::vector<ProcessId> members;
  for (const pid_t member : pids) {
    if (tracer_of(member) != 0 || context.journals.find(member) ||
        context.engines.residue_in(member).is_external)
      return std::nullopt;
    members.push_back(status_or_blank(member).id);
  }
  return Circle(context, std::move(members), std::move(turn));
}

void Circle::move(GpuState seeming, GpuState goal, const StepOptions& options) {
  const ProcessId own = status_or_blank(options.pid).id;
  const GpuState real = real_state_of(context_, options.pid);
  // The others have been here before it, or are a step further.
  if (real == goal || (real != seeming && goal == GpuState::kLocked))
    return note_seeming(own, goal, real);

  const JobLock lock(transformed(members_, &ProcessId::pid));
  const std::vector<GpuState> before = transformed(members_, [&](ProcessId id) {
    return seeming_state_of(id, real_state_of(context_, id.pid));
  });
  // The tracker cannot work while the driver has its process locked.
  if (real != GpuState::kRunning)
    come_back(real, real == GpuState::kLocked ? GpuState::kRunning : goal, options.map);
  // The caller's limit is for its own lock. After ours they may be waiting for a rank that is
  // locked.
  const Duration timeout =
      real == GpuState::kLocked ? context_.tuning.lock_timeout : options.lock_timeout;
  try {
    if (real != GpuState::kCheckpointed && goal != GpuState::kRunning) leave_running(goal, timeout);
  } catch (const Error&) {
    if (real == GpuState::kLocked)
      log::if_fails(log::detail, [&] { leave_running(real, timeout); });
    throw;
  }
  for (std::size_t i = 0; i < members_.size(); ++i)
    note_seeming(members_[i], members_[i] == own ? goal : before[i], goal);
}

std::vector<CudaProcess> Circle::cuda_processes() const {
  const auto inventory = context_.gpus.inventory_in_background();
  std::vector<CudaProcess> cuda;
  for (const ProcessId& id : members_) {
    const auto found = as_cuda_process(context_.gpus, id, cuda, inventory, context_.cancellation());
    if (!found) throw death_of(id.pid);
    cuda.push_back(found->first);
  }
  return cuda;
}

// Ranks are brought level by their trackers, whose gates then stay closed behind the driver's lock.
void Circle::leave_running(GpuState goal, Duration lock_timeout) const {
  Survey survey{.processes = members_, .is_locked = true};
  Blockers blockers = context_.blockers();
  survey_gpu_use(context_, survey, blockers);
  if (goal == GpuState::kCheckpointed)
    check_room_in_ram(context_, survey, "Raise the memory limit.", blockers);
  blockers.throw_if_any();
  auto engine = context_.engines.choose(EngineChoice::kAuto, {survey.cuda}, survey.inventory);
  if (goal == GpuState::kLocked && members_.size() == 1)
    return engine->driver().lock(survey.cuda, lock_timeout, nullptr);
  try {
    context_.engines.arm(engine, EngineChoice::kAuto, {}, survey.inventory);
    engine->lock(lock_timeout);
    // Until now they could allocate and share.
    survey.inventory = context_.gpus.inventory();
    std::vector<CudaProcess>& cuda = engine->job().processes;
    share_out(survey.inventory, cuda);
    blockers.add(unrestorable_imports(context_.gpus, cuda, survey.inventory,
                                      context_.engines.sharing_among(cuda)));
    blockers.throw_if_any();
    if (goal == GpuState::kLocked) return engine->driver().lock(cuda, lock_timeout, nullptr);
    for (const CudaProcess& process : cuda) note_gpu_needs(process);
    engine->checkpoint(nullptr);
    engine->driver().expect_state(GpuState::kCheckpointed);
  } catch (const Error&) {
    engine.reset();
    come_back(GpuState::kCheckpointed, GpuState::kRunning, {});
    throw;
  }
}

void Circle::come_back(GpuState from, GpuState goal, const GpuMap& map) const {
  std::vector<CudaProcess> cuda = cuda_processes();
  std::vector<GpuUse> guessed;
  for (CudaProcess& process : cuda) {
    const std::optional<std::vector<GpuUse>> noted = noted_gpu_needs(process.id);
    if (noted) process.memory = *noted;
    if (!noted && from == GpuState::kCheckpointed &&
        real_state_of(context_, process.id.pid) == from)
      std::ranges::copy(least_gpu_needs(context_, process.id.pid, map),
                        std::back_inserter(guessed));
  }
  const GpuWait wait{{}, context_.cancellation()};
  if (!guessed.empty()) reserve_gpu_room(context_.gpus, guessed, wait);
  const auto engine = context_.engines.adopt({cuda, map});
  engine->job().place_near(context_.gpus.inventory(), context_.pipeline);
  if (goal == GpuState::kLocked) {
    engine->restore({wait});
    DriverCycle& driver = engine->driver();
    return driver.lock(driver.in_state(cuda, GpuState::kRunning, nullptr), Duration(0), nullptr);
  }
  engine->refill({wait});
  for (const CudaProcess& process : cuda) forget_gpu_needs(process.id);
}

}  // namespace ckpt
