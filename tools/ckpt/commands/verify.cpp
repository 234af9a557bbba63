#include "core/pipeline/verify.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "tools/ckpt/command.h"

namespace ckpt {
namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  services.monitor().begin_phase("verify", "storage");
  use_source(services, arguments, result, [&](const SnapshotRef& source) {
    Snapshot snapshot = source.open(Trust::kAnyOwner);
    services.report.note_sizes(snapshot.manifest);
    verify_snapshot(services.pipeline, snapshot);
  });
  // That an older one is whole is no all-clear.
  for (const PassedOver& newer : *result.passed_over) {
    if (newer.error.id() != ErrorId::kNoSnapshot) throw Error(newer.error);
  }
  result.text = fmt::format("{} is intact: {}\n", printable(*result.location), summarize(services));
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
