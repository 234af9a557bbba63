#pragma once

#include "core/base/file.h"

namespace ckpt {

/// Opens a file that the user has named, for writing with `flags`, and creates it as a shell would.
/// Refuses a FIFO that gets no reader, or a file whose lease is not given up, within seconds.
UniqueFd open_output(const Path& path, int flags);

}  // namespace ckpt
