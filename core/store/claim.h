#pragma once

#include "core/base/file.h"
#include "core/os/procfs.h"

namespace ckpt {

/// Lies among a snapshot's files, and says who still needs them: their writer, and a job whose GPU
/// state may be nowhere else. It protects them by whatever path they are reached.
struct Claim {
  /// Of this process and `dependants`, for the snapshot that is to be at `location`.
  static Claim ours(const Path& location, std::vector<ProcessId> dependants);
  /// Of that process alone.
  static Claim of(ProcessId process);
  static std::optional<Claim> parse(const std::string& text);
  std::string text() const;

  /// Whether its processes ran on this kernel and among our PIDs.
  bool is_of_this_host() const;
  std::string host_name() const { return host.substr(0, host.find(' ')); }
  /// Such as "process 4242 on node1", for its writer.
  std::string describe() const;
  /// Whether all its processes have ended for certain. Of another host or container, that is not
  /// known.
  bool has_lapsed() const;
  /// The same where hosts may share a name: only processes that this kernel has run count.
  bool is_known_dead() const { return is_of_this_host() && has_lapsed(); }

  std::string location_name;
  std::string host;
  std::string boot;
  std::uint64_t pid_namespace = 0;
  std::vector<ProcessId> processes;  ///< The writer last.
};

/// See json_fields.h.
template <typename Visit>
void fields(Claim& claim, Visit visit) {
  visit("location", claim.location_name);
  visit("host", claim.host);
  visit("boot", claim.boot);
  visit("pid_namespace", claim.pid_namespace);
  visit("processes", claim.processes);
}

}  // namespace ckpt
