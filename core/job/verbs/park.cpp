#include "core/job/verbs/park.h"

#include <fmt/core.h>
#include <poll.h>

#include "core/base/log.h"
#include "core/engine/device/tracker_link.h"
#include "core/engine/parking/arbiter_client.h"
#include "core/engine/parking/eviction.h"
#include "core/job/preflight/host_checks.h"

namespace ckpt {
namespace {

using parking::GpuShare;

std::shared_ptr<TenantLink> call_tenant(const Context& context, ProcessId id) {
  refuse_if_unreachable(id);
  const pid_t thread = await_answer(context.gpus.driver_thread(id.pid), context.cancellation());
  std::optional<TrackerLink> tracker = TrackerLink::find({id, thread});
  if (!tracker) throw death_of(id.pid);
  tracker->wait_until_idle();
  std::vector<UniqueFd> sockets = tracker->call({tracker::Command::kCallTenant}).descriptors;
  tracker->end_session(true);
  auto tenant = std::make_shared<TenantLink>(sockets.empty() ? UniqueFd() : std::move(sockets[0]));
  // The job chose this socket. Root must not speak for it to anyone else.
  if (tenant->process() != id) throw tracker_error(id.pid, "has lost its socket");
  return tenant;
}

// Takes their reports until `is_over`.
void listen_until(const Tenants& tenants, const Cancellation& cancellation,
                  const std::function<bool()>& is_over) {
  std::vector<pollfd> waits = transformed(tenants, [](const auto& one) {
    return pollfd{one->socket(), POLLIN, 0};
  });
  for (WaitNotice notice("the job's GPU work, or GPU memory");; notice.tick()) {
    for (const auto& tenant : tenants) {
      while (tenant->receive(Clock::now())) {
      }
      if (tenant->is_gone() || !is_viable(tenant->process())) throw death_of(tenant->process().pid);
    }
    if (is_over()) return;
    cancellation.throw_if_requested();
    ::poll(waits.data(), waits.size(), static_cast<int>(kPollInterval.count()));
  }
}

void order_and_wait(const Context& context, const Tenants& tenants, parking::Order::Kind kind) {
  for (const auto& tenant : tenants) tenant->send({kind});
  listen_until(tenants, context.cancellation(),
               [&] { return std::ranges::all_of(tenants, &TenantLink::has_finished); });
}

Tenants call_tenants(const Context& context, const std::vector<ProcessId>& processes) {
  Tenants tenants = transformed(processes, [&](ProcessId id) { return call_tenant(context, id); });
  order_and_wait(context, tenants, parking::Order::Kind::kMeasure);
  return tenants;
}

std::uint64_t total_among(const Tenants& tenants, std::uint64_t GpuShare::*which) {
  return sum_of(tenants, [&](const auto& one) { return one->condition().total(which); });
}

Error failure_of(const TenantLink& tenant) {
  const parking::Report& report = tenant.report();
  const pid_t pid = tenant.process().pid;
  const std::string call =
      printable({report.call.data(), ::strnlen(report.call.data(), report.call.size())});
  if (report.code == parking::kCannotSpill) {
    return {Outcome::kUndone,
            fmt::format("process {} cannot use the directory for parked state: {}", pid, call),
            "Free some RAM, or space in its --spill or CKPT_SHARE_DIR (default: in /var/tmp).",
            ErrorId::kIoError};
  }
  if (report.code == parking::kUngated) {
    return {Outcome::kRefused,
            fmt::format("process {} has a way to the driver that passes the tracker by", pid),
            "Suspend it without --keep-context.", ErrorId::kWrongEngine};
  }
  return tracker_error(pid, fmt::format("failed at {} with error {}", call, report.code));
}

using GpuStates = std::vector<std::pair<ProcessId, GpuState>>;

// Of each process that uses CUDA. Nothing if the driver's thread in one waits for external state,
// since it would not answer then.
std::optional<GpuStates> gpu_states_of(const Context& context, const Survey& survey) {
  GpuStates states;
  for (const ProcessId& id : survey.processes) {
    if (!context.gpus.library_of(id.pid)) continue;
    context.gpus.load();
    refuse_if_unreachable(id);
    if (context.engines.residue_in(id.pid).is_external) return std::nullopt;
    if (const auto state = await_answer(context.gpus.state(id.pid), context.cancellation()))
      states.emplace_back(id, *state);
  }
  return states;
}

std::vector<ProcessId> parkable_processes(const Context& context, const Survey& survey) {
  Blockers blockers = context.blockers();
  check_no_journal(context, survey, blockers);
  blockers.throw_if_any();
  const std::optional<GpuStates> states = gpu_states_of(context, survey);
  if (!states) {
    throw Error({{survey.processes[0].pid, "the job is suspended, and its journal is missing",
                  fmt::format("Run `ckpt recover --pid {}`.", survey.processes[0].pid),
                  ErrorId::kJobUnfinished}});
  }
  std::vector<ProcessId> found = transformed(*states, &GpuStates::value_type::first);
  for (const ProcessId& id : found) {
    if (condition_of(id.pid)) continue;
    blockers.add({id.pid, fmt::format("process {} has no tracker that can park it", id.pid),
                  "Start the job with this release's `ckpt run --track`, or suspend it without "
                  "--keep-context.",
                  ErrorId::kWrongEngine});
  }
  if (found.empty()) blockers.add(without_cuda(survey.processes[0].pid));
  blockers.throw_if_any();
  return found;
}

void evict_all(const Context& context, const Tenants& tenants) {
  const Duration timeout = context.tuning.lock_timeout;
  const Clock::time_point start = Clock::now();
  for (unsigned tries = 0;; ++tries) {
    Eviction eviction(tenants, {.holds = true, .earlier_tries = tries}, Clock::now());
    listen_until(tenants, context.cancellation(),
                 [&] { return eviction.advance(Clock::now()) >= Eviction::State::kDone; });
    if (eviction.state() == Eviction::State::kDone) return;
    for (const auto& tenant : tenants) {
      if (tenant->answer() == parking::Answer::kFailed) throw failure_of(*tenant);
    }
    if (timeout != Duration(0) && Clock::now() > start + timeout)
      throw lock_timeout_of(tenants[0]->process().pid);
    // Those that are parked may be what the others' work waits for.
    order_and_wait(context, tenants, parking::Order::Kind::kRelease);
    std::this_thread::sleep_for(kPollInterval);
  }
}

// Jobs that share a GPU get their room from the arbiter, and the others have to find it free.
void await_room(const Context& context, const Tenants& tenants) {
  const Clock::time_point deadline = Clock::now() + context.tuning.wait_for_gpu;
  const auto has_room = [&] {
    BytesByGpu needed;
    for (const auto& tenant : tenants) {
      for (const auto& [gpu, bytes] : tenant->bytes(&GpuShare::parked_bytes)) {
        const auto free = tenant->free_bytes().find(gpu);
        if (free == tenant->free_bytes().end() || (needed[gpu] += bytes) <= free->second) continue;
        if (Clock::now() < deadline) {
          order_and_wait(context, tenants, parking::Order::Kind::kMeasure);
          return false;
        }
        throw Error({{tenant->process().pid,
                      fmt::format("the job needs {} of GPU memory to wake, and {} is free",
                                  format_size(needed[gpu]), format_size(free->second)),
                      "Free some, or wait for it with --wait-gpu.", ErrorId::kGpuFull}});
      }
    }
    return true;
  };
  poll_until(has_room, "free GPU memory", context.cancellation());
}

}  // namespace

std::optional<parking::Condition> condition_of(pid_t pid) {
  const std::optional<TrackerLink> tracker = TrackerLink::find({status_or_blank(pid).id});
  return tracker ? tracker->condition() : std::nullopt;
}

void park(const Context& context, pid_t pid) {
  const auto [lock, survey] = lock_running_job(context, pid, false);
  const Tenants tenants = call_tenants(context, parkable_processes(context, survey));
  context.report.engine = "device";
  context.monitor().begin_phase("park", "gpu");
  try {
    evict_all(context, tenants);
  } catch (...) {
    for (const auto& tenant : tenants) tenant->send({parking::Order::Kind::kRelease});
    throw;
  }
  context.report.raw_bytes = total_among(tenants, &GpuShare::parked_bytes);
}

std::vector<ProcessId> parked_among(const std::vector<ProcessId>& processes) {
  std::vector<ProcessId> parked = processes;
  std::erase_if(parked, [](ProcessId id) {
    const std::optional<TrackerLink> tracker = TrackerLink::find({id});
    const auto condition = tracker ? tracker->condition() : std::nullopt;
    return !condition || condition->is_parked == 0 || tracker->status().is_paused != 0;
  });
  return parked;
}

std::optional<std::vector<ProcessId>> merely_parked(const Context& context, pid_t pid) {
  if (context.journals.find(pid)) return std::nullopt;
  std::vector<ProcessId> parked;
  for (const auto& [id, state] : gpu_states_of(context, survey_tree(pid)).value_or(GpuStates())) {
    if (state != GpuState::kRunning || parked_among({id}).empty() ||
        context.engines.residue_in(id.pid).lacks_preemption)
      return std::nullopt;
    parked.push_back(id);
  }
  return parked.empty() ? std::nullopt : std::optional(parked);
}

void wake(const Context& context, const std::vector<ProcessId>& parked) {
  if (parked.empty()) return;
  const Tenants tenants = call_tenants(context, parked);
  context.report.engine = "device";
  context.report.raw_bytes = total_among(tenants, &GpuShare::parked_bytes);
  if (!shares_gpus(parked[0].pid)) await_room(context, tenants);
  context.monitor().begin_phase("wake", "gpu");
  // A job that shares its GPU may be parked again at once.
  const auto wakes = transformed(tenants, [](const auto& one) { return one->condition().wakes; });
  order_and_wait(context, tenants, parking::Order::Kind::kRelease);
  listen_until(tenants, context.cancellation(), [&] {
    bool are_awake = true;
    for (std::size_t i = 0; i < tenants.size(); ++i) {
      const TenantLink& tenant = *tenants[i];
      if (tenant.condition().is_parked == 0 || tenant.condition().wakes > wakes[i]) continue;
      if (parking::is_lasting(tenant.report().code)) throw failure_of(tenant).as(Outcome::kPaused);
      are_awake = false;
    }
    return are_awake;
  });
}

void end_holds(const Context& context, const std::vector<ProcessId>& processes) {
  std::vector<ProcessId> held = parked_among(processes);
  std::erase_if(held, [](ProcessId id) {
    return condition_of(id.pid).value_or(parking::Condition()).is_held == 0;
  });
  if (!held.empty())
    order_and_wait(context, call_tenants(context, held), parking::Order::Kind::kRelease);
}

}  // namespace ckpt
