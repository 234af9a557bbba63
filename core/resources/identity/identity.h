#pragma once

#include "core/format/manifest.h"
#include "core/os/procfs.h"

// How a job learns that it has been restored, and who it is now. See docs/replicas.md.
namespace ckpt {

/// Of all the keys and values that users set for one job.
inline constexpr std::size_t kValueBytesMax = 32 * kKiB;
/// Starts the keys that ckpt sets itself.
inline constexpr std::string_view kOwnKeyPrefix = "CKPT_";

/// Where a running job comes from.
struct Descent {
  /// An ID for each of its latest lives, with the present one last. A life lasts from a start or a
  /// restore until its top process ends, so clones have all but their last in common.
  std::vector<std::string> lives;
  std::string snapshot;  ///< The ID of the one that it was last restored from, if it was.
};

Descent descent_of(pid_t top);

/// Whether it can tell a job of its restore, which those that end, stop or continue it cannot.
bool is_notice(int signal);
/// Whether it is such a signal, and the process has a handler for it.
bool is_caught_notice(pid_t pid, std::uint64_t signal);

}  // namespace ckpt
