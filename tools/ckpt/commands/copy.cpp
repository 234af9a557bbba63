#include "core/job/copy.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  const auto source = services.locations.resolve(*arguments.from);
  const auto destination = services.locations.resolve(*arguments.to);
  copy(services, *source, *destination, arguments.force);
  result.location = destination->name();
  result.text = fmt::format("Copied {} to {}: {}\n", printable(source->name()),
                            printable(destination->name()), summarize(services));
}

}  // namespace

Command copy_command() {
  return {"copy",
          "Copy a snapshot between directories, nodes and pipes",
          "ckpt copy /nvme/snap tcp://node2:7070/snap --key-file /etc/ckpt/key",
          Command::Kind::kTouches,
          {{"SOURCE", &Arguments::from, "The snapshot", Parameter::Need::kRequired},
           {"DESTINATION", &Arguments::to, "Where its copy is to be", Parameter::Need::kRequired},
           {"--force", &Arguments::force, "Replace a snapshot that is there, atomically"}},
          run};
}

}  // namespace ckpt
