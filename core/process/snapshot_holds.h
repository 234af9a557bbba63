#pragma once

#include "core/base/wait.h"
#include "core/process/descriptors.h"

// A job can mark stretches of its code in which it must not be saved. See docs/replicas.md.
namespace ckpt {

/// Waits until the job is in no such stretch. It can begin none until the result is destroyed.
/// A `timeout` of 0 is no limit.
std::vector<UniqueFd> exclude_holds(const DescriptorTables& job, Duration timeout,
                                    const Cancellation& cancellation);

/// Throws if the frozen job is in one after all, as a process can be that has only just started.
void refuse_if_held(const DescriptorTables& job);

}  // namespace ckpt
