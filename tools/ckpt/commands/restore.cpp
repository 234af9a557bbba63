#include "core/job/restore.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/compatibility.h"
#include "io/directory_reader.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void prepare(const Arguments& arguments) {
  if (const auto manifest = try_read_manifest(*arguments.from)) keep_pids_free(*manifest);
}

void run(const Context& context, const Arguments& arguments, Result& result) {
  restore(context, {*arguments.from,
                    {arguments.standard_output, arguments.standard_error, arguments.wait},
                    arguments.pid_file});
  log::note("restored " + summarize(context));
  result.text = fmt::format("{}\n", *context.report.pid);
  result.text_is_commentary = false;
}

}  // namespace

Command restore_command() {
  return {"restore",
          "Start a saved job again, and print its PID",
          "ckpt restore --from /nvme/snap",
          Command::Kind::kTouches,
          {{"--from", &Arguments::from, "The snapshot", Parameter::Need::kRequired},
           {"--wait", &Arguments::wait,
            "Stay in the foreground, forward signals, and exit with the job's status"},
           {"--pidfile", &Arguments::pid_file, "Write the job's PID here once it runs"},
           {"--stdout", &Arguments::standard_output, "Append the job's standard output here"},
           {"--stderr", &Arguments::standard_error, "Append the job's standard error here"}},
          run,
          prepare};
}

}  // namespace ckpt
