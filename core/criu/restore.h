#pragma once

#include "core/criu/criu.h"
#include "core/criu/run.h"

namespace ckpt {

/// Criu::start_restore with `program`, whose images pass through pipes and never touch a disk.
std::unique_ptr<CriuRestore> start_streamed_restore(const CriuProgram& program, Pipeline& pipeline,
                                                    const Path& directory,
                                                    const CriuRestore::Subject& subject);

}  // namespace ckpt
