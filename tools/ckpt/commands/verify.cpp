#include "core/pipeline/verify.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  context.monitor().begin_phase("verify", "storage");
  Snapshot snapshot = context.storage.open(*arguments.snapshot, Storage::Trust::kAnyOwner);
  context.report.raw_bytes = snapshot.manifest.raw_bytes();
  context.report.stored_bytes = snapshot.manifest.stored_bytes();
  verify_snapshot(context.pipeline, snapshot);
  result.text = fmt::format("{} is intact: {}\n", printable(arguments.snapshot->string()),
                            summarize(context));
}

}  // namespace

Command verify_command() {
  return {"verify",
          "Check every byte of a snapshot",
          "ckpt verify /nvme/snap",
          Command::Kind::kLooks,
          {{"SNAPSHOT", &Arguments::snapshot, "The snapshot", Parameter::Need::kRequired}},
          run};
}

}  // namespace ckpt
