#include "core/job/verbs/recover.h"

#include <fmt/core.h>

#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  recover(services, {.pid = *arguments.pid,
                     .from = arguments.path,
                     .force = arguments.force,
                     .spool = arguments.spool,
                     .wait_for_gpu = arguments.pause.wait_for_gpu});
  const Report& report = services.report;
  result.text = report.peer
                    ? fmt::format("The job runs at {} as process {}\n", *report.peer, *report.pid)
                    : fmt::format("Process {} is running\n", *arguments.pid);
}

}  // namespace

Command recover_command() {
  return {"recover",
          "Bring a job back after an interrupted command; safe to repeat",
          "ckpt recover --pid 4242",
          Command::Kind::kTouches,
          {{"--pid", &Arguments::pid, "Any process of the job", Parameter::Need::kRequired},
           {"--from", &Arguments::path, "A good copy of the snapshot that has the GPU's state"},
           {"--force", &Arguments::force,
            "Run the job despite doubt about its migration, or about room on its GPUs"}},
          run};
}

}  // namespace ckpt
