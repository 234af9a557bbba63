#pragma once

#include "core/base/metrics.h"
#include "tools/ckpt/command_line.h"

namespace ckpt {

/// Lets `change` act on the metrics in `file`, which many commands may share, and replaces it
/// whole. Refuses a file that has any other content. Throws ErrorId::kInUse if another process
/// keeps it locked for seconds.
void update_metrics_file(const Path& file, const std::function<void(Metrics&)>& change);

/// Counts the result in the invocation's file, if it has one. A failure only gives a note.
void record_metrics(const Invocation& invocation, const Result& result) noexcept;

}  // namespace ckpt
