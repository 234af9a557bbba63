#include "core/job/verbs/status.h"

#include <algorithm>

#include "core/base/ranges.h"
#include "core/engine/parking/arbiter_client.h"
#include "core/job/preflight/host_checks.h"
#include "core/job/verbs/park.h"

namespace ckpt {
namespace {

std::string driver_state_of(GpuHost& gpus, pid_t pid) {
  const auto answer = gpus.state(pid);
  if (!is_ready(answer, std::chrono::seconds(5))) return "busy";
  return answer.get() ? std::string(to_string(*answer.get())) : "no-cuda";
}

std::string state_of(const Context& context, pid_t pid) {
  const char run_state = status_or_blank(pid).state;
  if (run_state == 'T' || run_state == 't') return "stopped";
  if (!context.gpus.library_of(pid)) return "no-cuda";
  try {
    return driver_state_of(context.gpus, pid);
  } catch (const Error& error) {
    // Programs load the driver on hosts without a GPU too, but this one may have a GPU that is
    // hidden from us.
    if (error.outcome() != Outcome::kRefused) throw;
    context.blockers().add({0, error.what(), error.remedy(), error.id(), Blocker::Weight::kWarns});
    return "unknown";
  }
}

using Listed = std::map<pid_t, parking::Condition>;

// Only root can count on reading a process's memory, so others ask their arbiter.
void add_parking(ProcessReport& process, const Listed& listed) {
  const auto entry = listed.find(process.pid);
  const auto condition = entry != listed.end() ? entry->second : condition_of(process.pid);
  if (!condition) return;
  process.parked_bytes = condition->total(&parking::GpuShare::parked_bytes);
  process.parked_ram_bytes = condition->ram_bytes;
  process.spilled_bytes = condition->spilled_bytes;
  process.wakes = condition->wakes;
  process.wake_seconds = static_cast<double>(condition->wake_ns) / 1e9;
  if (process.state != "running") return;
  if (condition->is_parked != 0) process.state = "parked";
  if (condition->want != parking::Want::kNothing) process.state = "waiting";
}

Listed listed_for(const Context& context) {
  return context.privileges.trace ? Listed() : list_tenants();
}

}  // namespace

JobReport status(const Context& context, pid_t pid) {
  const Survey survey = survey_tree(pid);
  Blockers blockers;
  check_privileges(context, false, blockers);
  // A user may look at their own job, though ckpt's journals are closed to them.
  if (memory_map_of(pid).empty()) blockers.throw_if_any();

  JobReport report{"running"};
  const std::optional<Journal> journal = context.journals.find(pid);
  if (journal) {
    report.state = rule_of(journal->state).status;
    if (journal->disposable) report.location = journal->source;
  }
  if (JobLock::is_held(pid)) report.state = "busy";
  const Listed listed = listed_for(context);
  for (const ProcessId& id : survey.processes) {
    ProcessReport process{id.pid, state_of(context, id.pid), 0, command_of(id.pid)};
    if (process.state == "running" || process.state == "locked")
      process.gpu_bytes = sum_of(context.gpus.inventory().use_of(id.pid), &GpuUse::bytes);
    if (report.state == "running" &&
        (process.state == "locked" || process.state == "checkpointed")) {
      report.state = "suspended";
    }
    if (process.state != "no-cuda") add_parking(process, listed);
    report.processes.push_back(std::move(process));
  }
  for (const char* state : {"waiting", "parked"}) {
    if (report.state == "running" &&
        std::ranges::count(report.processes, state, &ProcessReport::state) > 0)
      report.state = state;
  }
  return report;
}

std::vector<JobReport> status_of_host(const Context& context) {
  // A user whose jobs share a GPU sees their own.
  if (listed_for(context).empty()) require_privileges(context, false);
  std::set<pid_t> journaled;
  for (const Journal& journal : context.journals.all()) {
    if (!journal.is_obsolete()) journaled.insert(journal.top_process());
  }
  std::set<pid_t> candidates = journaled;
  for (const pid_t pid : all_processes()) {
    if (context.gpus.library_of(pid) && !is_same_file(proc_path(pid, "exe"), "/proc/self/exe"))
      candidates.insert(pid);
  }
  // Nothing says where a job begins. Its launcher has usually loaded the driver too, or is the
  // same program.
  for (const pid_t pid : std::set(candidates)) {
    const pid_t parent = status_or_blank(pid).parent;
    if (!journaled.contains(pid) && command_of(parent) == command_of(pid))
      candidates.insert(parent);
  }
  std::set<pid_t> tops = candidates;
  for (const pid_t pid : candidates) {
    for (const pid_t member : process_tree(pid)) {
      if (member != pid && !journaled.contains(member)) tops.erase(member);
    }
  }
  std::vector<JobReport> jobs;
  for (const pid_t pid : tops) {
    try {
      JobReport job = status(context, pid);
      const bool uses_gpu = std::ranges::any_of(
          job.processes, [](const ProcessReport& one) { return one.state != "no-cuda"; });
      if (uses_gpu || journaled.contains(pid)) jobs.push_back(std::move(job));
    } catch (const Error& error) {
      if (error.id() != ErrorId::kNoProcess) throw;
    }
  }
  return jobs;
}

}  // namespace ckpt
