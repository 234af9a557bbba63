#include "core/job/verbs/copy.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  const SnapshotRef destination = services.places.resolve(*arguments.to);
  use_source(services, arguments, result, [&](const SnapshotRef& source) {
    // What a pipe has been given of one snapshot cannot be taken back.
    if (arguments.writes_to_pipe() && !result.passed_over->empty())
      throw Error(result.passed_over->back().error);
    copy(services, source, destination, arguments.force);
    result.text = fmt::format("Copied {} to {}: {}\n", printable(source.address()),
                              printable(destination.address()), summarize(services));
  });
  result.location = destination.address();
}

}  // namespace

Command copy_command() {
  return {"copy",
          "Copy a snapshot between directories, nodes, buckets and pipes",
          "ckpt copy /nvme/snap tcp://node2:7070/snap --key-file /etc/ckpt/key",
          Command::Kind::kTouches,
          {{"SOURCE", &Arguments::from, "The snapshot", Parameter::Need::kRequired},
           {"DESTINATION", &Arguments::to, "Where its copy is to be", Parameter::Need::kRequired},
           {"--force", &Arguments::force, "Replace a snapshot that is there, atomically"}},
          run};
}

}  // namespace ckpt
