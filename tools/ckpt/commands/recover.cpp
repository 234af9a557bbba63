#include "core/job/recover.h"

#include <fmt/core.h>

#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  recover(context, *arguments.pid, arguments.from);
  result.text = fmt::format("Process {} is running\n", *arguments.pid);
}

}  // namespace

Command recover_command() {
  return {"recover",
          "Bring a job back after an interrupted command; safe to repeat",
          "ckpt recover --pid 4242",
          Command::Kind::kTouches,
          {{"--pid", &Arguments::pid, "Any process of the job", Parameter::Need::kRequired},
           {"--from", &Arguments::from, "A good copy of the snapshot that has the GPU's state"}},
          run};
}

}  // namespace ckpt
