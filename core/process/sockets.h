#pragma once

#include <sys/types.h>

#include <set>
#include <vector>

#include "core/base/error.h"
#include "core/base/file.h"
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

/// A blocker for each address that is in use, or absent, in the calling thread's network namespace.
std::vector<Blocker> taken_addresses(const std::vector<Listener>& listeners);

/// Clears their ports of connections that have been closed, which taken_addresses() does not count.
void free_ports(const std::vector<Listener>& listeners);

/// Whether that namespace has its loopback interface up.
bool has_loopback();

bool is_socket_file(const Listener& listener);

/// The entry of a directory like /tmp that is this socket's file, or holds it and only other
/// sockets. A clone can do without the original's.
std::optional<Path> temporary_entry_of(const Listener& listener);

/// Makes the directories that socket files were in, which programs remove as they end.
void make_socket_directories(const std::vector<Listener>& listeners, uid_t owner);

}  // namespace ckpt
