#pragma once

#include "core/format/manifest.h"
#include "core/os/procfs.h"

// How a job learns that it has been restored, and who it is now. See docs/replicas.md.
namespace ckpt {

/// Of all of a job's keys and values together.
inline constexpr std::size_t kValueBytesMax = 32 * kKiB;
/// Starts the keys that ckpt sets itself.
inline constexpr std::string_view kOwnKeyPrefix = "CKPT_";

struct NewIdentity {
  std::vector<KeyValue> values;
  int signal = 0;  ///< For the top process, if not 0.
};

/// Whether it can tell a job of its restore, which those that end, stop or continue it cannot.
bool is_notice(int signal);

/// Gives the restored `processes`, which must be stopped, their values, and leaves them the signals
/// that tell of it. The top one comes first. Returns the job's new generation.
std::uint64_t give_identity(const std::vector<ProcessId>& processes, const std::string& snapshot_id,
                            const NewIdentity& identity);

}  // namespace ckpt
