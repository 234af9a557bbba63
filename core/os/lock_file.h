#pragma once

#include "core/base/file.h"

namespace ckpt {

/// An exclusive lock, which ends with its holder. It is on a regular file, which only its owner can
/// open and which exists only meanwhile, so it also holds among the hosts of a network file system.
class LockFile {
 public:
  /// Nothing if another holds the lock.
  static std::optional<LockFile> try_acquire(const Path& path);
  /// Whether somebody holds it, found out without taking it.
  static bool is_held(const Path& path);
  /// Removes the file that a dead holder has left. It makes no try_acquire() fail.
  static void sweep(const Path& path);

  LockFile(LockFile&&) = default;
  LockFile& operator=(LockFile&&) = delete;
  ~LockFile();

 private:
  LockFile(Path path, UniqueFd fd) : path_(std::move(path)), fd_(std::move(fd)) {}

  Path path_;
  UniqueFd fd_;
};

}  // namespace ckpt
