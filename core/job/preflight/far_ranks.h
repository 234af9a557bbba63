#pragma once

#include "core/base/blockers.h"
#include "core/resources/job_resources.h"

namespace ckpt {

/// Adds a blocker if the job seems to have connections to ranks outside it, other than `links`. All
/// ranks would die of their closing after a restore.
void check_no_far_ranks(const JobResources& job, Blockers& blockers,
                        const std::vector<NodeLink>& links = {});

}  // namespace ckpt
