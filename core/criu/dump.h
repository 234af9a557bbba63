#pragma once

#include "core/criu/criu.h"
#include "core/criu/run.h"

namespace ckpt {

/// Criu::start_dump with `program`, whose images pass through pipes and never touch a disk.
std::unique_ptr<CriuDump> start_streamed_dump(const CriuProgram& program, Pipeline& pipeline,
                                              const Path& directory,
                                              const CriuDump::Subject& subject);

}  // namespace ckpt
