#pragma once

#include "core/base/metrics.h"
#include "tools/service/request.h"
#include "tools/service/result.h"

namespace ckpt::service {

/// Lets `change` act on the metrics in `file`, which many commands may share, and replaces it
/// whole. Refuses a file that has any other content. Throws ErrorId::kInUse if another process
/// keeps it locked for seconds.
void update_metrics_file(const Path& file, const std::function<void(Metrics&)>& change);

/// Counts the result in the request's file, if it has one. A failure only gives a note.
void record_metrics(const Request& request, const Result& result) noexcept;

}  // namespace ckpt::service
