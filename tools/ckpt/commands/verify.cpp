#include "core/pipeline/verify.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  context.monitor().begin_phase("verify", "storage");
  const OpenLocation source(context, *arguments.from, arguments.credentials);
  Snapshot snapshot = source->open(Trust::kAnyOwner);
  context.report.note_sizes(snapshot.manifest);

  verify_snapshot(context.pipeline, snapshot);
  result.text = fmt::format("{} is intact: {}\n", printable(source->name()), summarize(context));
}

}  // namespace

Command verify_command() {
  return {"verify",
          "Check every byte of a snapshot",
          "ckpt verify /nvme/snap",
          Command::Kind::kLooks,
          {{"SNAPSHOT", &Arguments::from, "The snapshot", Parameter::Need::kRequired}},
          run};
}

}  // namespace ckpt
