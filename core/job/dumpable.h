#pragma once

#include "core/job/survey.h"
#include "core/criu/run.h"

// What keeps CRIU from dumping a job, and clearing away as much of that as is harmless.
namespace ckpt {

/// Adds what CRIU could not dump, even after make_dumpable.
void check_dumpable(const Survey& survey, Blockers& blockers);
/// Refuses if this CRIU is too old for the job.
void check_criu_suits(const CriuProgram& criu, const Survey& survey);

/// Closes the GPU's devices in forked workers, and gives a session of its own to each process whose
/// session CRIU cannot see.
void make_dumpable(const Survey& survey);

}  // namespace ckpt
