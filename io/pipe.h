#pragma once

#include "core/base/units.h"
#include "core/store/snapshot_ref.h"
#include "core/store/storage.h"

namespace ckpt {

/// A snapshot as one stream on standard input or output; see docs/format.md. To be opened, it first
/// lands in `landing`, in files that have no name by the time anything reads them. A write fails if
/// the reader takes nothing for `patience`.
std::unique_ptr<SnapshotRef> pipe_snapshot(Storage& storage, Pipeline& pipeline,
                                           const Path& landing, std::optional<Duration> patience);

}  // namespace ckpt
