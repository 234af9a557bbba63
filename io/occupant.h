#pragma once

#include "core/base/error.h"
#include "core/base/file.h"

namespace ckpt {

/// What is in a directory that a snapshot is to be put in.
struct Occupant {
  /// Throws if a read of its manifest fails.
  explicit Occupant(const Path& directory);

  bool has_snapshot = false;
  std::optional<std::string> foreign_entry;  ///< One that ckpt did not put there.
  std::optional<Blocker> protection;         ///< Why not even --force may replace the snapshot.
  bool is_claimed = false;                   ///< The protection ends with the command that set it.
};

/// Whether ckpt gives this name to a file of a snapshot, finished or not.
bool is_our_file_name(const std::string& name);

}  // namespace ckpt
