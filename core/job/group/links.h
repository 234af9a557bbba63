#pragma once

#include "core/criu/tcp.h"

// The TCP connections between a job's nodes.
namespace ckpt {

/// A connection whose other end is not on its own node's part of the job.
struct OuterEnd {
  NodeLink link;  ///< Without its rank.
  TcpPosition position;
};

/// What one node has dumped.
struct DumpedPart {
  std::string snapshot_id;
  std::vector<OuterEnd> ends;
  std::vector<TcpEnds> ownerless;    ///< On its host. See SocketDiagnostics.
  std::vector<std::uint16_t> ports;  ///< That it listens at.
};

/// Fails a save for a connection that was not at rest, as `how` says.
Error unsteady(const TcpEnds& ends, const char* how);

/// Each node's links, by rank. The rest of its ends lead out of the job. Throws unless all links
/// can go on from these dumps with no byte lost or repeated, wherever the nodes come back.
std::vector<std::vector<NodeLink>> pair_ends(const std::vector<DumpedPart>& parts,
                                             const std::vector<std::string>& addresses);

/// What becomes of the sockets of the node that `manifest` has, if the nodes are now at
/// `addresses`. Both ends of a link get the same answer. It asks the calling thread's network which
/// of its other addresses the node still has.
NewAddresses new_addresses(const Manifest& manifest, const std::vector<std::string>& addresses);

}  // namespace ckpt
