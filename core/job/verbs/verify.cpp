#include "core/job/verbs/verify.h"

#include "core/pipeline/verify.h"
#include "core/store/parts.h"

namespace ckpt {

void verify(const Context& context, const SnapshotRef& source) {
  Snapshot snapshot = source.open(Trust::kAnyOwner);
  context.report.note_sizes(snapshot.manifest);
  verify_snapshot(context.pipeline, snapshot);
  for (unsigned rank = 1; rank < snapshot.manifest.group.parts.size(); ++rank) {
    Snapshot part = open_part(context.places, source, snapshot.manifest, rank, Trust::kAnyOwner);
    verify_snapshot(context.pipeline, part);
  }
}

}  // namespace ckpt
