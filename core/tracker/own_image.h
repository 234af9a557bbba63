#pragma once

namespace ckpt::tracker {

/// Moves this library's pages from its file to a memfd of the same name. A snapshot then holds
/// them, and restores after ckpt has been upgraded or moved. If that fails, nothing changes.
void detach_from_own_file();

}  // namespace ckpt::tracker
