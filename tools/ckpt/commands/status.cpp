#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

std::string describe(const JobReport& job) {
  const pid_t pid = job.processes.at(0).pid;
  std::string text = fmt::format("Job {} is {}", pid, job.state);
  if (!job.location.empty()) text += " to " + printable(job.location.string());
  if (job.state == "interrupted") text += fmt::format(": run `ckpt recover --pid {}`", pid);
  constexpr const char* kRow = "\n{:>8}  {:<12}  {:>10}  {}";
  text += fmt::format(kRow, "PID", "STATE", "GPU MEMORY", "COMMAND");
  for (const ProcessReport& process : job.processes) {
    text += fmt::format(kRow, process.pid, process.state,
                        process.gpu_bytes > 0 ? format_size(process.gpu_bytes) : "-",
                        join_words(process.command));
  }
  return text + "\n";
}

void run(const Services& services, const Arguments& arguments, Result& result) {
  services.report.pid = arguments.pid;
  result.text_is_commentary = false;
  if (arguments.pid) {
    result.text = describe(result.job.emplace(status(services, *arguments.pid)));
    return;
  }
  for (const JobReport& job : result.jobs.emplace(status_of_host(services)))
    result.text += (result.text.empty() ? "" : "\n") + describe(job);
  if (result.text.empty()) result.text = "No job uses a GPU, and ckpt has paused none\n";
}

}  // namespace

Command status_command() {
  return {"status",
          "Show the state of a job's processes, or of all GPU jobs on this host",
          "ckpt status --pid 4242",
          Command::Kind::kLooks,
          {{"--pid", &Arguments::pid, "The job's top process"}},
          run};
}

}  // namespace ckpt
