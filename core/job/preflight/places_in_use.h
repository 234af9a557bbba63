#pragma once

#include "core/job/context.h"

namespace ckpt {

/// Those of `directories` that must stay as they are while `snapshot` is restored, and why: one is
/// that snapshot, or a paused job, a command under way or a server relies on it, on whatever host.
std::map<Path, std::string> reasons_to_keep(const Context& context, const Snapshot& snapshot,
                                            const std::set<Path>& directories);

}  // namespace ckpt
