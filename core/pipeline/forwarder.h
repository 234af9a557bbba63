#pragma once

#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Passes chunks on from a spool as they arrive there. It has threads and buffers of its own, so a
/// slow sink never holds up the spool.
class Forwarder {
 public:
  Forwarder(Pipeline& beside, SnapshotWriter& spool, RecordSink& sink, Compression compression)
      : records_(spool.read_back()),
        pipeline_(beside.monitor(), beside.threads()),
        store_(pipeline_, sink, compression) {}
  ~Forwarder() { store_.cancel(); }

  /// For the store that fills the spool, which must be destroyed before this.
  ChunkStore::Follower follower() {
    return [this](const Extent& extent) { store_.submit_copy(*records_, extent); };
  }
  ChunkStore& store() { return store_; }

 private:
  std::unique_ptr<RecordSource> records_;
  Pipeline pipeline_;
  ChunkStore store_;
};

}  // namespace ckpt
