#pragma once

#include "core/job/capture/route.h"
#include "core/job/preflight/survey.h"

namespace ckpt {

/// The most that the rounds of send_ahead() send, for state of that size.
constexpr std::uint64_t precopy_bytes_max(std::uint64_t bytes) { return bytes + bytes / 4; }

/// Sends the job's host memory, and what the armed `engine` can give, while the job runs. Goes
/// round again for what has changed, until the rounds stop shrinking. Then has `target`, to which
/// `route` leads, fill its GPUs with what did not change.
void send_ahead(const Context& context, const Survey& survey, GpuEngine& engine, Route& route,
                MigrationTarget& target, const Arrival& arrival);

}  // namespace ckpt
