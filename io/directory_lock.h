#pragma once

#include "core/os/lock_file.h"

namespace ckpt {

/// Keeps other commands, on any host, from publishing or tidying in a snapshot's directory. The
/// lock is a file in it: one on the directory itself would be local to each client of NFS.
class DirectoryLock {
 public:
  /// Locks nothing if `directory` is absent. Throws if another command keeps it for seconds.
  explicit DirectoryLock(const Path& directory);

  /// Whether there is a directory.
  explicit operator bool() const { return static_cast<bool>(directory_); }
  /// Leads to the directory that is locked, whatever becomes of its name.
  Path pinned() const;

 private:
  bool try_acquire(const Path& directory);

  UniqueFd directory_;
  std::optional<LockFile> file_;
};

}  // namespace ckpt
