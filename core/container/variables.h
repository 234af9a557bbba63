#pragma once

#include "core/base/blockers.h"
#include "core/container/spec.h"

// A restored program keeps the variables that it started with. So a container may start from a
// snapshot only if it has the same, but for those that differ from one container to the next.
namespace ckpt {

/// One for each variable that is to be compared, and one that says that these are all.
std::vector<KeyValue> variable_terms_of(const ContainerSpec& spec);

/// Adds a blocker for each variable in which `spec` differs from the `saved` terms.
void check_variables(const std::vector<KeyValue>& saved, const ContainerSpec& spec,
                     Blockers& blockers);

}  // namespace ckpt
