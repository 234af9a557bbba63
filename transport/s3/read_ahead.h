#pragma once

#include "transport/s3/folder.h"

namespace ckpt::s3 {

/// The records of the snapshot in `folder`, within the bucket's memory.
///
/// A request takes tens of milliseconds however little it asks for, and readers ask for single
/// records. So this fetches a BlockPlan's blocks ahead of each reader. A block goes once all its
/// records have been read. One that is needed again after that gets a request of its own, so no
/// order of reads multiplies the traffic.
std::unique_ptr<RecordSource> read_ahead_in(const Folder& folder, const Manifest& manifest,
                                            std::span<const Extent> extents);

}  // namespace ckpt::s3
