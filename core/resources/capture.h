#pragma once

#include "core/base/blockers.h"
#include "core/pipeline/chunk_store.h"
#include "core/resources/job_resources.h"

namespace ckpt {

/// What a save takes besides the job's processes.
struct CaptureOptions {
  std::vector<Path> files;
  /// For how long the connections of a job that is ended wait for its restore.
  std::optional<Duration> keep_connections;
  bool takes_layer = true;  ///< False if a container's engine saves its changed files itself.
};

/// What the kinds know of one save. All of it outlives their Captures.
struct CaptureScope {
  Pipeline& pipeline;
  const CaptureOptions& options;
  std::optional<Path> destination;  ///< If the snapshot goes to a directory.
  Duration lock_timeout{0};
  std::vector<Blocker>& warnings;
};

/// One kind's share in one save, with the data that it carries from step to step. The steps come in
/// this order, and end at the first failure. Destroying it leaves the job as it was.
class Capture {
 public:
  virtual ~Capture() = default;

  /// Adds what keeps the options from being met. Changes nothing.
  virtual void check(const JobResources& /*job*/, Blockers& /*blockers*/) {}
  /// Does the slow work while the job still runs. `store` is the snapshot's own.
  virtual void prepare(const JobResources& /*job*/, ChunkStore& /*store*/) {}
  /// The job is about to be paused.
  virtual void before_pause(const JobResources& /*job*/) {}
  /// CRIU has frozen the job, and is copying its pages. `job` outlives this object.
  virtual void after_freeze(const JobResources& /*job*/) {}
  /// Adds its part to the snapshot of the frozen job. `spool` leads to `store`, and may be faster.
  virtual void capture(const JobResources& /*job*/, ChunkStore& /*store*/, ChunkStore& /*spool*/,
                       Manifest& /*manifest*/) {}
  /// The job has been thawed.
  virtual void release() {}
  /// The snapshot is durable, and the job and CRIU have ended.
  virtual void after_end() noexcept {}
};

}  // namespace ckpt
