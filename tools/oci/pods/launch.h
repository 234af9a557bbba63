#pragma once

#include "tools/oci/pods/pod.h"
#include "tools/oci/runc.h"
#include "tools/oci/tenants.h"

namespace ckpt {

/// A call of `create` for one of a pod's containers.
struct PodLaunch {
  const RuncCall& call;
  Pod& pod;
  ContainerStreams& streams;
  Tenant tenant;

  /// `location` as the commands take it. Refuses one that is not the tenant's, and a pod that could
  /// write to its snapshots.
  std::string admit(const std::string& location) const;
  /// The name of the series that the annotation ckpt/WISH and `suffix` stand for.
  std::string series_named(const std::string& wish, const std::string& suffix) const;
  /// Returns why there is no container, if that is so.
  std::optional<Error> restore(const std::string& location) const;
  void start_cold(const std::string& reason) const;
};

/// Whether an annotation has the container start from a snapshot, or give one.
bool uses_snapshots(const Pod& pod);

/// Does all that the pod's annotations ask for. If it returns, the container exists.
void launch_pod(RuncCall call, Pod& pod);

/// Its causes in one, as the reason why a container has not come from `location`.
Error cannot_start_from(const std::string& location, const Error& error);

}  // namespace ckpt
