#pragma once

#include "core/job/journal.h"
#include "core/job/survey.h"

// The steps that `save` and `suspend` share, on the way to a job whose GPU is free.
namespace ckpt {

/// Whether the job's GPU state will go through the agent: as --engine says, or under `auto` if
/// the driver has passed its self-test. Says why not.
bool may_use_agent(const Context& context, const Survey& survey);

/// Runs `arm`. If that fails under `auto`, says why, takes the agents out of the way and returns
/// false, for the caller to go on with the driver engine.
bool try_to_arm(const Context& context, GpuJob& gpu, const std::function<void()>& arm);

/// Locks the job, brings `survey` and `journal` up to date, and takes the state off the GPU:
/// through `store` if rings are armed, and otherwise into the job's RAM. Leaves the agents
/// disarmed, and returns a stream per CUDA process, empty if its image stayed in the job.
std::vector<StreamInfo> vacate_gpu(const Context& context, Survey& survey, Journal& journal,
                                   GpuJob& gpu, ChunkStore* store);

/// Runs `steps` with `journal` written. If they throw, brings the job back, closes the journal and
/// rethrows, with the outcome that the job really had.
void run_or_roll_back(const Context& context, Journal& journal, const std::function<void()>& steps);

}  // namespace ckpt
