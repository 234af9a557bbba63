#pragma once

#include "tools/oci/pods/pod.h"

// Removes the series that ckpt has named for pods, once nothing uses them. A node notes which its
// containers use, and adds that to a register in the namespace's first location, which all share.
namespace ckpt {

/// The series `name` stays while the container exists, and then while the API server has `owner`.
void note_use(const Pod& pod, const std::string& name, const std::string& owner);

/// Brings the namespace's register up to date, and removes each series that has had no use for
/// `age`. The tenant's settings must have been exported.
void sweep_namespace(const std::string& space, Duration age);

/// One that is not there counts as removed.
void remove_series(const std::string& address);

}  // namespace ckpt
