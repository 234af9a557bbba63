#pragma once

#include "core/base/file.h"
#include "core/os/procfs.h"

// A claim is a file among a snapshot's own that says who still needs them: their writer, and a job
// whose GPU state may be nowhere else. It protects them by whatever path they are reached.
namespace ckpt {

struct Claim {
  /// Of this process and `dependants`, for the snapshot that is to be at `location`.
  static Claim ours(const Path& location, std::vector<ProcessId> dependants);
  /// Nothing if `file` is missing, another user's, or not understood.
  static std::optional<Claim> read(const Path& file);
  void write(const Path& file) const;

  /// Whether all its processes have ended for certain. Of another host or container, that is not
  /// known.
  bool has_lapsed() const;

  std::string location_name;
  std::string host;
  std::string boot;
  std::uint64_t pid_namespace = 0;
  std::vector<ProcessId> processes;  ///< The writer last.
};

std::string claim_file_name(const std::string& id);
bool is_claim_file_name(const std::string& name);

}  // namespace ckpt
