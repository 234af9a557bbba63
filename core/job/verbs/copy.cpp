#include "core/job/verbs/copy.h"

#include "core/job/preflight/destination.h"
#include "core/store/parts.h"

namespace ckpt {
namespace {

// The copy will be ours, so it must not launder what another user wrote.
constexpr Trust kTrustOfCopies = Trust::kMustBeOurs;

void check_place_of_copy(const Context& context, const SnapshotRef& destination, bool replace) {
  context.monitor().begin_phase("preflight", "ckpt");
  Blockers blockers = context.blockers();
  check_destination(context, destination, {.replace = replace}, blockers);
  blockers.throw_if_any();
  context.monitor().begin_phase("copy", "storage");
}

// Node 0's goes last, since it makes the others count.
Copied copy_all_parts(const Context& context, const SnapshotRef& source,
                      const SnapshotRef& destination, bool replace) {
  Snapshot snapshot = source.open(kTrustOfCopies);
  for (unsigned rank = 1; rank < snapshot.manifest.group.parts.size(); ++rank) {
    Snapshot part = open_part(context.places, source, snapshot.manifest, rank, kTrustOfCopies);
    const SnapshotRef place = part_of(context.places, destination, rank);
    check_place_of_copy(context, place, true);
    copy_snapshot(context.pipeline, part, *place.create({true}));
    context.monitor().begin_phase("copy", "storage");
  }
  return copy_snapshot(context.pipeline, snapshot, *destination.create({replace}));
}

}  // namespace

void copy(const Context& context, const SnapshotRef& source, const SnapshotRef& destination,
          bool replace) {
  check_place_of_copy(context, destination, replace);
  const Repository::Relay relay = source.repository->relay();
  const Copied made = relay ? relay(*destination.create({replace}))
                            : copy_all_parts(context, source, destination, replace);
  context.report.note_sizes(made.manifest);
  context.report.reused_bytes = made.reused_bytes;
}

}  // namespace ckpt
