#pragma once

#include "tools/oci/pods/launch.h"
#include "tools/oci/pods/pod_group.h"
#include "tools/service/supervision/host_crew.h"

// A minder is a process beside one container, on its node, that runs a supervisor's policy for it.
// It outlasts the call that starts it, and restarts of containerd and of the DaemonSet.
namespace ckpt {

/// Runs `work` in a new minder.
void fork_minder(const std::function<void()>& work);

/// A crew that saves to `series` with the tenant's settings, which must have been exported.
service::HostCrew crew_of_pod(service::Children& children, const std::string& series,
                              bool may_end_job, service::Reporter report,
                              service::Restorer restorer = nullptr, unsigned rank = 0);

/// How a container with ckpt/continue is to be saved.
struct Keeping {
  supervisor::Plan plan;
  std::optional<PodGroup> group;
};

/// Refuses a container that could not be continued.
Keeping keeping_of(const PodLaunch& launch);
/// Has a minder continue the container or start it, and save it from then on.
void start_kept(const PodLaunch& launch, const Keeping& keeping);

/// For a call of `kill`. False if it is for runc: only a minder from start_kept() takes a signal,
/// as its notice.
bool give_notice(const RuncCall& call);

}  // namespace ckpt
