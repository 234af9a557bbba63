#pragma once

#include "core/criu/criu.h"
#include "core/criu/run.h"

namespace ckpt {

/// See CriuDump::make_trial_namespaces.
Namespaces make_trial_namespaces(const CriuProgram& program, pid_t root,
                                 const std::set<pid_t>& pids, const Path& scratch, bool is_early);

/// See CriuDump::try_restore. `files` are those of the dump, without its pages.
void run_trial(const CriuProgram& program, CriuFiles files, const CriuDump::Trial& trial,
               const Cancellation& cancellation);

}  // namespace ckpt
