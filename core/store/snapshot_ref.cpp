#include "core/store/snapshot_ref.h"

#include "core/pipeline/chunk_store.h"

namespace ckpt {

Copied copy_snapshot(Pipeline& pipeline, Snapshot& snapshot, SnapshotSink& sink) {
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
