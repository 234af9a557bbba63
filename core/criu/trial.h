#pragma once

#include "core/criu/criu.h"
#include "core/criu/run.h"

namespace ckpt {

/// See CriuDump::try_restore. `files` are those of the dump, without its pages.
void run_trial(const CriuProgram& program, CriuFiles files, const CriuDump::Trial& trial,
               const Cancellation& cancellation);

}  // namespace ckpt
