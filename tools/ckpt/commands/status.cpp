#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  services.report.pid = arguments.pid;
  const JobReport& job = result.job.emplace(status(services, *arguments.pid));
  result.text_is_commentary = false;
  result.text = fmt::format("Job {} is {}", *arguments.pid, job.state);
  if (!job.location.empty()) {
    result.location = job.location;
    result.text += " to " + printable(job.location.string());
  }
  if (job.state == "interrupted") {
    result.text += fmt::format(": run `ckpt recover --pid {}`", *arguments.pid);
  }
  constexpr const char* kRow = "\n{:>8}  {:<12}  {:>10}  {}";
  result.text += fmt::format(kRow, "PID", "STATE", "GPU MEMORY", "COMMAND");
  for (const ProcessReport& process : job.processes) {
    result.text += fmt::format(kRow, process.pid, process.state,
                               process.gpu_bytes > 0 ? format_size(process.gpu_bytes) : "-",
                               join_words(process.command));
  }
  result.text += "\n";
}

}  // namespace

Command status_command() {
  return {"status",
          "Show the state of each of a job's processes",
          "ckpt status --pid 4242",
          Command::Kind::kLooks,
          {{"--pid", &Arguments::pid, "The job's top process", Parameter::Need::kRequired}},
          run};
}

}  // namespace ckpt
