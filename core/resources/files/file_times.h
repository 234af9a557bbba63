#pragma once

namespace ckpt {

/// Sees to it that from now on every write to the open file changes its times, and returns whether
/// it could. Without this, a store through anybody's shared mapping need not. It waits until the
/// file's dirty pages are written.
bool make_writes_show(int fd);

/// False if make_writes_show() is sure to fail, as for a file in memory. It does not wait.
bool can_show_writes(int fd);

}  // namespace ckpt
