#include "core/job/verbs/copy.h"

#include "core/job/preflight/destination.h"

namespace ckpt {

void copy(const Context& context, const SnapshotRef& source, const SnapshotRef& destination,
          bool replace) {
  context.monitor().begin_phase("preflight", "ckpt");
  Blockers blockers = context.blockers();
  check_destination(context, destination, {.replace = replace}, blockers);
  blockers.throw_if_any();

  context.monitor().begin_phase("copy", "storage");
  const Copied made = copy_snapshot(context.pipeline, source, *destination.create({replace}));
  context.report.note_sizes(made.manifest);
  context.report.reused_bytes = made.reused_bytes;
}

}  // namespace ckpt
