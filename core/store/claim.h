#pragma once

#include "core/base/file.h"
#include "core/os/procfs.h"

namespace ckpt {

/// Lies among a snapshot's files, and says who still needs them: their writer, and a job whose GPU
/// state may be nowhere else. It protects them by whatever path they are reached.
struct Claim {
  /// Of this process and `dependants`, for the snapshot that is to be at `location`.
  static Claim ours(const Path& location, std::vector<ProcessId> dependants);
  static std::optional<Claim> parse(const std::string& text);
  std::string text() const;

  /// Whether all its processes have ended for certain. Of another host or container, that is not
  /// known.
  bool has_lapsed() const;

  std::string location_name;
  std::string host;
  std::string boot;
  std::uint64_t pid_namespace = 0;
  std::vector<ProcessId> processes;  ///< The writer last.
};

}  // namespace ckpt
