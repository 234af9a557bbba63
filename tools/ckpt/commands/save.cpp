#include "core/job/save.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  save(context, {*arguments.pid, *arguments.to, arguments.stop, arguments.force});
  result.location = arguments.to;
  result.text = fmt::format("Saved {}process {} to {}: {}\n", arguments.stop ? "and stopped " : "",
                            *arguments.pid, printable(arguments.to->string()), summarize(context));
}

}  // namespace

Command save_command() {
  return {"save",
          "Snapshot a process and its descendants",
          "ckpt save --pid 4242 --to /nvme/snap --stop",
          Command::Kind::kTouches,
          {{"--pid", &Arguments::pid, "The job's top process", Parameter::Need::kRequired},
           {"--to", &Arguments::to, "A new or empty directory", Parameter::Need::kRequired},
           {"--stop", &Arguments::stop, "End the job once the snapshot is durable"},
           {"--force", &Arguments::force, "Replace a snapshot that is there, atomically"}},
          run};
}

}  // namespace ckpt
