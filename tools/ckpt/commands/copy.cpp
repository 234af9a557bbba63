#include <fmt/core.h>

#include "core/base/log.h"
#include "core/job/destination.h"
#include "tools/ckpt/command.h"

namespace ckpt {

namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  context.monitor().begin_phase("preflight", "ckpt");
  const OpenLocation source(context, *arguments.from, arguments.credentials);
  const OpenLocation destination(context, *arguments.to, arguments.credentials);
  Blockers blockers;
  check_destination(context, *destination, arguments.force, 0, blockers);
  blockers.throw_if_any();

  context.monitor().begin_phase("copy", "storage");
  const SnapshotRef::Copy copy = source->copy_to(context.pipeline, *destination->create(arguments.force));
  context.report.note_sizes(copy.manifest);
  context.report.reused_bytes = copy.reused_bytes;

  result.location = destination->name();
  result.text = fmt::format("Copied {} to {}: {}\n", printable(source->name()),
                            printable(destination->name()), summarize(context));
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
