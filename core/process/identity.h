#pragma once

#include "core/format/manifest.h"
#include "core/os/procfs.h"

// How a job learns that it has been restored, and who it is now. See docs/replicas.md.
namespace ckpt {

/// Of all the keys and values that users set for one job.
inline constexpr std::size_t kValueBytesMax = 32 * kKiB;
/// Starts the keys that ckpt sets itself.
inline constexpr std::string_view kOwnKeyPrefix = "CKPT_";

struct NewIdentity {
  std::vector<KeyValue> values;
  int signal = 0;  ///< For the top process, if not 0.
  /// That of a new container, with any bytes. It replaces all the values of earlier restores.
  std::optional<std::vector<KeyValue>> environment;
};

/// Whether it can tell a job of its restore, which those that end, stop or continue it cannot.
bool is_notice(int signal);

/// Gives the restored `processes`, which must be stopped, their values, and leaves them the signals
/// that tell of it. The top one comes first. Returns the job's new generation.
std::uint64_t give_identity(const std::vector<ProcessId>& processes, const std::string& snapshot_id,
                            const NewIdentity& identity);

}  // namespace ckpt
