#pragma once

#include "core/base/units.h"
#include "core/store/repository.h"

namespace ckpt {

/// One snapshot without a name, as a stream on standard input or output; see docs/format.md. To be
/// opened, it first lands in the directory `landing`, in files that have no name by the time
/// anything reads them. A write fails if the reader takes nothing for `patience`.
std::shared_ptr<Repository> pipe_repository(std::shared_ptr<Repository> landing, Pipeline& pipeline,
                                            std::optional<Duration> patience);

}  // namespace ckpt
