#pragma once

#include <optional>
#include <string>

#include "core/base/cancellation.h"
#include "core/os/lock_file.h"

namespace ckpt {

/// Where locks, journals and CRIU's sockets live: $CKPT_STATE_DIR, or /run/ckpt. Not created.
Path state_directory();

/// Tells our PID namespace from others that share the state directory, and so goes after a PID in a
/// name there. It is empty for the host's own.
const std::string& pid_namespace_tag();
/// Whether the PID namespace with that tag, of this boot, is known to have ended. Only a process in
/// the host's own can see that.
bool has_pid_namespace_ended(const std::string& tag);
/// For what should outlast a reboot: $CKPT_STATE_DIR, or /var/cache/ckpt. Not created.
Path cache_directory();
/// For what belongs to the host, whichever set of jobs a command is for: $CKPT_CACHE_DIR, or
/// /var/cache/ckpt. Not created.
Path host_cache_directory();

/// An exclusive lock among this host's ckpt processes. It ends with its holder.
class HostLock {
 public:
  /// Nothing if another process holds the lock.
  static std::optional<HostLock> try_acquire(const std::string& name);
  /// Waits for it. `subject` tells the user what for.
  static HostLock acquire(const std::string& name, std::string subject,
                          const Cancellation& cancellation);
  /// Whether some process holds it, found out without taking it.
  static bool is_held(const std::string& name);
  /// Removes the files of locks whose holders were killed.
  static void sweep();

 private:
  explicit HostLock(LockFile file) : file_(std::move(file)) {}

  LockFile file_;
};

}  // namespace ckpt
