#pragma once

#include <map>
#include <string>

#include "core/criu/pages.h"
#include "core/format/manifest.h"

// CRIU keeps all of a job's TCP connections or none. ckpt keeps those with both ends in the job,
// which may be on two nodes.
namespace ckpt {

/// How far one end of a connection has got, in TCP's sequence numbers.
struct TcpPosition {
  std::uint32_t kept_from = 0;  ///< The first that it could still send again.
  std::uint32_t sent_to = 0;
  std::uint32_t received_to = 0;
  bool is_opening = false;     ///< It has none of those numbers yet.
  bool has_all_input = false;  ///< Its peer has shut down.

  /// Whether `receiver` lacks nothing that this end has dropped, and has nothing that it has yet to
  /// send.
  bool fits(const TcpPosition& receiver) const {
    return receiver.received_to - kept_from <= sent_to - kept_from;
  }
};

/// Of each open connection in `files`, by its inode.
std::map<std::uint64_t, TcpPosition> tcp_positions(const CriuFiles& files);

/// The addresses that a node's sockets get in place of those that they had.
struct NewAddresses {
  std::map<std::string, std::string> own;
  std::vector<NodeLink> links;  ///< Each with both its ends as they are to be.
};

inline bool is_tcp_stream_file(const std::string& name) { return name.starts_with("tcp-stream-"); }

/// Throws unless CRIU's `files` have every inner connection, with no byte lost between its ends.
void check_inner_connections(const CriuFiles& files);

/// Closes every other connection in `files`, but for `links`. Of an inner one, it hands the
/// receiver what has yet to be sent: CRIU would send that before the receiver exists, and the
/// kernel would answer with a reset.
void mend_connections(CriuFiles& files, const std::vector<NodeLink>& links);

/// After that, gives the sockets their `addresses`. Any other connection whose own the calling
/// thread's network lacks, as on another host, moves to the loopback address.
void move_sockets(CriuFiles& files, const NewAddresses& addresses);

}  // namespace ckpt
