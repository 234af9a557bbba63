#pragma once

#include <sys/types.h>

#include <set>
#include <vector>

#include "core/format/manifest.h"

// The addresses that a job's sockets have.
namespace ckpt {

struct JobSockets {
  std::vector<Listener> listeners;
  bool has_internet_sockets = false;
  bool talks_to_itself = false;  ///< Some TCP connection has both its ends in the job.
};

JobSockets find_sockets(const std::vector<pid_t>& tree);

/// The Unix sockets in `tree` whose other end is outside it, as /proc names them: "socket:[N]".
std::set<std::string> outer_unix_sockets(const std::vector<pid_t>& tree);

/// Whether the calling thread's network namespace has its loopback interface up.
bool has_loopback();

}  // namespace ckpt
