#include "core/job/verbs/copy.h"

#include "core/job/preflight/destination.h"

namespace ckpt {

void copy(const Context& context, SnapshotRef& source, SnapshotRef& destination, bool replace) {
  context.monitor().begin_phase("preflight", "ckpt");
  Blockers blockers = context.blockers();
  check_destination(context, destination, {.replace = replace}, blockers);
  blockers.throw_if_any();

  context.monitor().begin_phase("copy", "storage");
  const SnapshotRef::Copy made = source.copy_to(context.pipeline, *destination.create({replace}));
  context.report.note_sizes(made.manifest);
  context.report.reused_bytes = made.reused_bytes;
}

}  // namespace ckpt
