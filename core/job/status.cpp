#include "core/job/status.h"

#include "core/job/preflight/host_checks.h"

namespace ckpt {
namespace {

std::string state_of(GpuHost& gpus, pid_t pid) {
  const char run_state = process_status(pid).value_or(ProcessStatus()).state;
  if (run_state == 'T' || run_state == 't') return "stopped";
  if (!gpus.library_of(pid)) return "no-cuda";
  const auto answer = gpus.state(pid);
  if (!is_ready(answer, std::chrono::seconds(5))) return "busy";
  return answer.get() ? std::string(to_string(*answer.get())) : "no-cuda";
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
  for (const ProcessId& id : survey.processes) {
    ProcessReport process{id.pid, state_of(context.gpus, id.pid), 0, command_of(id.pid)};
    if (process.state == "running" || process.state == "locked") {
      for (const GpuUse& use : context.gpus.inventory().use_of(id.pid))
        process.gpu_bytes += use.bytes;
    }
    if (report.state == "running" &&
        (process.state == "locked" || process.state == "checkpointed")) {
      report.state = "suspended";
    }
    report.processes.push_back(std::move(process));
  }
  return report;
}

}  // namespace ckpt
