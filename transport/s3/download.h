#pragma once

#include "transport/s3/folder.h"

namespace ckpt::s3 {

/// Opens the snapshot in `folder`, as Repository::open does.
Snapshot open_folder(const Folder& folder);

}  // namespace ckpt::s3
