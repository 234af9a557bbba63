#pragma once

#include "core/process/saved_files/capture.h"
#include "core/process/saved_files/placement.h"

// The files that a container has written to its root and to /dev/shm.
namespace ckpt {

/// Adds those of the frozen container that `manifest` describes to that manifest. A root that is
/// not an overlay has no changes to tell, and a /dev/shm of the container's own is CRIU's concern.
void capture_layer(Pipeline& pipeline, const JobResources& job, ChunkStore& store,
                   ChunkStore& spool, Manifest& manifest);

/// Puts them into another container's root and /dev/shm, which nothing may be running in. Until
/// keep(), destroying it leaves those as they were.
class PlacedLayer {
 public:
  /// Gives the snapshot's files their new paths, and keeps the references.
  PlacedLayer(Pipeline& pipeline, Snapshot& snapshot, const ContainerSite& site);

  /// Deletes what they have replaced, and what the container had deleted.
  void keep();

 private:
  PlacedFiles files_;
  std::vector<Path> deleted_;
};

}  // namespace ckpt
