#pragma once

#include "core/job/context.h"

namespace ckpt {

/// How a job's state travels to its snapshot. The GPU's part always lands first in one of the
/// journal's directories, where `recover` finds it.
class Route {
 public:
  virtual ~Route() = default;

  virtual ChunkStore& gpu_store() = 0;
  /// For the job's own memory, which needs no safe copy: the job still has it.
  virtual ChunkStore& host_store() = 0;
  /// The snapshot's own store, for what needs no safe copy and keeps no job waiting.
  virtual ChunkStore& late_store() = 0;
  /// How many bytes pass a store while the job is paused, for the progress bar.
  virtual std::uint64_t traffic(std::uint64_t gpu_bytes, std::uint64_t total_bytes) const = 0;

  /// Waits until all that gpu_store() was given has landed. Valid for as long as this lives. Not
  /// for a job that is leaving.
  virtual StoredChunks& landed() = 0;
  /// Takes the rest of the way, commits the snapshot, and reports its sizes.
  virtual void commit(Manifest& manifest) = 0;
};

struct Routing {
  CreateOptions create;  ///< Its draft is filled in from the journal.
  Compression compression = Compression::kAuto;
  /// The job stays paused until all has arrived, and not only until all is spooled.
  bool is_leaving = false;
  std::function<void()> before_commit;  ///< See SavePlan.
};

/// Begins the snapshot at `destination`, whose repository must outlive the route. If the journal
/// has a spool, the job waits only for that. It must have one unless the destination is a
/// directory, since `recover` finds the GPU's state nowhere else.
std::unique_ptr<Route> open_route(const Context& context, const Journal& journal,
                                  const SnapshotRef& destination, Routing routing);

}  // namespace ckpt
