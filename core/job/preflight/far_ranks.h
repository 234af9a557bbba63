#pragma once

#include "core/base/blockers.h"
#include "core/resources/job_resources.h"

namespace ckpt {

/// Adds a blocker if the job seems to be one node of a job on several, whose ranks would all die of
/// closed connections after a restore.
void check_no_far_ranks(const JobResources& job, Blockers& blockers);

}  // namespace ckpt
