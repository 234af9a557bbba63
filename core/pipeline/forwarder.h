#pragma once

#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Fills a spool, and passes each chunk on to a sink as it arrives there. Both parts share the
/// pipeline's workers, but only a Feeder waits for the sink, so a slow one never holds up the
/// spool.
class Forwarder {
 public:
  /// Without a `spool_compression`, the spool gets each chunk as the sink is to have it.
  /// `spool` must be in a directory. `sink` must not wait in write(), which the workers call.
  Forwarder(Pipeline& pipeline, SnapshotSink& spool, std::optional<Compression> spool_compression,
            RecordSink& sink, Compression compression)
      : spooled_(spool.read_back()),
        feeder_(pipeline),
        sending_(pipeline, sink, compression, feeder_),
        spooling_(pipeline, spool, spool_compression.value_or(compression),
                  {&sending_, spooled_.get(), !spool_compression}) {}
  ~Forwarder() { sending_.cancel(); }

  ChunkStore& spooling() { return spooling_; }
  /// Drain spooling() first.
  ChunkStore& sending() { return sending_; }

 private:
  std::unique_ptr<RecordSource> spooled_;
  Feeder feeder_;
  ChunkStore sending_;
  ChunkStore spooling_;
};

}  // namespace ckpt
