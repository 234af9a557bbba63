#pragma once

#include "core/container/setup.h"
#include "core/resources/saved_files/capture.h"
#include "core/resources/saved_files/placement.h"

// The files that a container has written to its root and to /dev/shm.
namespace ckpt {

/// Takes them, and notes the image that they lie over. A root that is not an overlay has no changes
/// to tell, and a /dev/shm of the container's own is CRIU's concern.
class LayerCapture final : public Capture {
 public:
  explicit LayerCapture(const CaptureScope& scope) : scope_(scope) {}

  void check(const JobResources& job, Blockers& blockers) override;
  void prepare(const JobResources& job, ChunkStore& store) override;
  void capture(const JobResources& job, ChunkStore& store, ChunkStore& spool,
               Manifest& manifest) override;

 private:
  /// As it walks the files, it adds to `container`, which must outlive it, what has been deleted.
  FileCapture changes_of(ContainerInfo& container) const;

  const CaptureScope& scope_;
  std::optional<KeyValue> image_;
};

/// Puts them into another container's root and /dev/shm, which nothing may be running in.
class PlacedLayer final : public Rebuild {
 public:
  /// Keeps the references.
  PlacedLayer(const RestoreScope& scope, const ContainerSetup& setup)
      : manifest_(scope.snapshot.manifest), setup_(setup), files_(scope.pipeline, scope.snapshot) {}

  /// Gives the snapshot's files their new paths.
  void place(Namespaces::Plan& plan) override;
  /// Deletes what they have replaced, and what the container had deleted. That cannot wait for
  /// keep(), since a container that runs could put links in its way.
  void before_running() override;

 private:
  Manifest& manifest_;
  const ContainerSetup& setup_;
  PlacedFiles files_;
  std::vector<Path> deleted_;
};

}  // namespace ckpt
