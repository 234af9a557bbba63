#pragma once

#include "core/job/frozen_job.h"
#include "core/pipeline/forwarder.h"

namespace ckpt {

/// A frozen job whose state is on its way to a peer or a pipe. Neither counts as safe, so each
/// chunk of the GPU's goes to the journal's spool first.
class Shipment {
 public:
  /// A job that `is_leaving` stays paused until all has arrived; any other, until all is spooled.
  Shipment(const Context& context, Capture& capture, std::unique_ptr<SnapshotSink> sink,
           Compression compression, bool is_leaving);

  FrozenJob& job() { return job_; }
  /// Waits until all has been sent, and commits the snapshot.
  void deliver();

 private:
  const Context& context_;
  const std::unique_ptr<SnapshotSink> sink_;
  const std::unique_ptr<SnapshotWriter> spool_;
  Forwarder forwarder_;
  FrozenJob job_;
};

}  // namespace ckpt
