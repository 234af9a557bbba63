#pragma once

#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

#include <map>
#include <set>
#include <vector>

#include "core/format/manifest.h"
#include "core/resources/tables.h"

// A job's sockets, and where they lead.
namespace ckpt {

struct JobSocket {
  pid_t pid = 0;  ///< With `fd`, the first descriptor of it.
  int fd = 0;
  std::string target;  ///< As /proc names it: "socket:[N]".
  int domain = 0;
  int protocol = 0;
  Listener near;  ///< Its address is empty if it has none.
  Listener far;   ///< Only for TCP.
  bool is_listening = false;
  bool is_inner = false;   ///< It is a TCP connection whose other end is in the job too.
  bool has_input = false;  ///< Data, or connections to accept.
  int flags = 0;
  std::string name;  ///< Of a Unix socket, as in sun_path.
  /// Where its file is now, if that was renamed or linked. `near` has the first.
  std::vector<std::string> paths;
  bool has_unknown_link = false;
  bool has_unusable_name = false;  ///< CRIU cannot save or bind it, after a rename.

  /// Whether it is a TCP connection whose other end is not in the job.
  bool has_outer_peer() const { return far.port != 0 && !is_inner; }
  std::uint64_t inode() const {
    return leading_number(target.substr(target.find('[') + 1)).value();
  }
};

/// What is in an AF_UNIX `address` of that `size`: an abstract name, a path, or nothing.
std::string name_in(const sockaddr_un& address, socklen_t size);

/// The file of a Unix socket, with O_PATH. Empty if it has none.
UniqueFd file_of_socket(int socket);

struct JobSockets {
  std::vector<JobSocket> all;
  bool has_internet_sockets = false;
  bool has_inner_connections = false;
  /// The type of each Unix socket whose other end is outside the job, by its target.
  std::map<std::string, int> outer;
  /// The targets of those other ends, where the job itself made the pair.
  std::set<std::string> far_ends_of_own_pairs;

  /// Whether it needs that socket's address again.
  bool is_listener(const JobSocket& socket) const;
  /// All those addresses.
  std::vector<Listener> listeners() const;
};

/// Our `copy` of the socket `file`. It does not tell where that leads.
JobSocket examine_socket(const OpenFile& file, int copy);

/// Whether one of the sockets has a descriptor waiting in it.
bool has_descriptors_in_flight(const DescriptorTables& tables);

/// Lets the kernel deliver what it can on the job's inner connections, and takes nothing from them.
void settle_inner_connections(const JobSockets& sockets);

/// All but where the Unix sockets lead.
JobSockets find_sockets(const DescriptorTables& tables);
/// Adds that. Throws if the job's network namespace cannot be entered.
void find_outer_unix_sockets(const DescriptorTables& tables, JobSockets& sockets);

}  // namespace ckpt
