#include "core/job/status.h"

#include "core/job/journal.h"
#include "core/job/survey.h"
#include "core/os/host.h"

namespace ckpt {
namespace {

std::string state_of(pid_t pid) {
  const char run_state = process_status(pid).value_or(ProcessStatus()).state;
  if (run_state == 'T' || run_state == 't') return "stopped";
  if (!cuda_library_of(pid)) return "no-cuda";
  const auto answer = Driver::instance().state(pid);
  if (!is_ready(answer, std::chrono::seconds(5))) return "busy";
  return answer.get() ? std::string(to_string(*answer.get())) : "no-cuda";
}

}  // namespace

JobReport status(pid_t pid) {
  const Survey survey = survey_tree(pid);
  Blockers blockers;
  check_privileges(false, blockers);
  // A user may look at their own job, though ckpt's journals are closed to them.
  if (memory_map_of(pid).empty()) blockers.throw_if_any();

  JobReport report{"running"};
  const std::optional<Journal> journal = Journal::find(pid);
  if (journal) {
    report.state = journal->step == Journal::Step::kSuspended ? "suspended" : "interrupted";
    if (journal->step == Journal::Step::kArrived) report.state = "arriving";
    if (journal->step == Journal::Step::kCommitted) report.state = "leaving";
    if (journal->disposable) report.location = journal->source;
  }
  if (JobLock::is_held(pid)) report.state = "busy";
  for (const ProcessId& id : survey.processes) {
    ProcessReport process{id.pid, state_of(id.pid), 0, command_of(id.pid)};
    if (process.state == "running" || process.state == "locked") {
      for (const GpuUse& use : Inventory::take().use_of(id.pid)) process.gpu_bytes += use.bytes;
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
