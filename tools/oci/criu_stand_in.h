#pragma once

#include <span>

namespace ckpt {

/// How the runtime wrapper has the stand-in restore a snapshot, although runc stands between them:
/// it gives runc this directory, in the container's bundle, as that of CRIU's images.
struct PodRestore {
  static constexpr const char* kDirectory = "ckpt-images";
  // The wrapper's files in it:
  static constexpr const char* kLocation = "location";
  static constexpr const char* kMembers = "members";  ///< RestoreJob's, one on each line.
  /// "PID FD" of the container's standard error. runc has another, since it complains there.
  static constexpr const char* kErrors = "errors";
  /// A Seat as JSON, if the job has other nodes. Its socket is a descriptor of that same PID.
  static constexpr const char* kSeat = "seat";
  static constexpr const char* kResult = "result";  ///< The stand-in's, from service::pack().
};

/// This program under the name `criu`, as container runtimes call that. It saves and restores whole
/// containers itself, and becomes the real CRIU for all else. Returns the exit status.
int run_as_criu(std::span<char*> words);

}  // namespace ckpt
