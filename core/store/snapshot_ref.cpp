#include "core/store/snapshot_ref.h"

#include "core/pipeline/chunk_store.h"

namespace ckpt {

Copied copy_snapshot(Pipeline& pipeline, const SnapshotRef& source, SnapshotSink& sink) {
  if (std::optional<Copied> relayed = source.repository->relay_to(sink)) return std::move(*relayed);
  // The copy will be ours, so it must not launder what another user wrote.
  Snapshot snapshot = source.open(Trust::kMustBeOurs);
  pipeline.monitor().expect(snapshot.manifest.raw_bytes());
  ChunkStore store(pipeline, sink, Compression::kNever);
  store.copy_from(snapshot.chunks);
  const std::vector<Extent> extents = store.drain();
  pipeline.monitor().begin_phase("commit", "storage");
  pipeline.cancellation().throw_if_requested();
  sink.commit(snapshot.manifest, extents);
  return {snapshot.manifest, store.reused_bytes()};
}

}  // namespace ckpt
