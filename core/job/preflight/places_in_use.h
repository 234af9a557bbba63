#pragma once

#include "core/job/context.h"

namespace ckpt {

/// Why `directory` must stay as it is while `snapshot` is restored, if it must: it is that
/// snapshot, or a paused job, a command under way or a server relies on it, on whatever host.
std::optional<std::string> reason_to_keep(const Context& context, const Snapshot& snapshot,
                                          const Path& directory);

}  // namespace ckpt
