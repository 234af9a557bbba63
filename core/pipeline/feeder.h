#pragma once

#include "core/pipeline/pipeline.h"

namespace ckpt {

/// One thread and a set of buffers, with which a ChunkStore waits for its sink so that the
/// pipeline's workers never do. It must outlive the tasks that it is given.
class Feeder {
 public:
  explicit Feeder(Pipeline& pipeline);

  /// As many as the pipeline has, and so more than it has workers.
  BufferPool& records() { return records_; }

  /// Queues `task` for the feeder's thread, as part of `group`. Any thread may call this, and it
  /// never waits.
  void post(TaskGroup& group, std::function<void()> task);
  /// Passes `task`, which may hold one buffer, from the feeder's thread to the workers. Waits while
  /// one per worker has yet to begin: if those held every buffer, a worker that waits for one would
  /// wait for ever.
  void run_on_worker(TaskGroup& group, std::function<void()> task);

 private:
  Pipeline& pipeline_;
  BufferPool records_;
  TaskGroup not_begun_;
  WorkerPool thread_{1};
};

}  // namespace ckpt
