#pragma once

#include <sys/types.h>

#include <set>
#include <vector>

#include "core/format/manifest.h"
#include "core/process/descriptors.h"

// The addresses that a job's sockets have.
namespace ckpt {

struct JobSockets {
  std::vector<Listener> listeners;
  bool has_internet_sockets = false;
  bool has_inner_connections = false;  ///< Some TCP connection has both its ends in the job.
};

JobSockets find_sockets(const DescriptorTables& tables);

/// The Unix sockets in `tables` whose other end is not, as /proc names them: "socket:[N]".
std::set<std::string> outer_unix_sockets(const DescriptorTables& tables);

}  // namespace ckpt
