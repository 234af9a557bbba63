#pragma once

#include "core/pipeline/chunk_store.h"

namespace ckpt {

/// Fills a spool, and passes each chunk on to a sink as it arrives there. That second part has
/// threads and buffers of its own, so a slow sink never holds up the spool.
class Forwarder {
 public:
  /// Without a `spool_compression`, the spool gets each chunk as the sink is to have it.
  Forwarder(Pipeline& pipeline, SnapshotWriter& spool, std::optional<Compression> spool_compression,
            RecordSink& sink, Compression compression)
      : spooled_(spool.read_back()),
        pipeline_(pipeline.monitor(), pipeline.threads()),
        sending_(pipeline_, sink, compression),
        spooling_(pipeline, spool, spool_compression.value_or(compression),
                  {&sending_, spooled_.get(), !spool_compression}) {}
  ~Forwarder() { sending_.cancel(); }

  ChunkStore& spooling() { return spooling_; }
  /// Drain spooling() first.
  ChunkStore& sending() { return sending_; }

 private:
  std::unique_ptr<RecordSource> spooled_;
  Pipeline pipeline_;
  ChunkStore sending_;
  ChunkStore spooling_;
};

}  // namespace ckpt
