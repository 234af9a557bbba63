#pragma once

#include "core/store/repository.h"
#include "transport/s3/folder.h"

namespace ckpt::s3 {

/// A new snapshot in `folder`, as Repository::create gives. A record counts as written once it is
/// in a pack's buffer, so it is safe only after the commit.
std::unique_ptr<SnapshotSink> start_upload(const Folder& folder, const CreateOptions& options,
                                           const std::optional<Folder>& parent);

}  // namespace ckpt::s3
