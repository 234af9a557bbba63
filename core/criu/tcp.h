#pragma once

#include <string>

#include "core/criu/pages.h"

// CRIU keeps all of a job's TCP connections or none. ckpt keeps those with both ends in the job.
namespace ckpt {

inline bool is_tcp_stream_file(const std::string& name) { return name.starts_with("tcp-stream-"); }

/// Throws unless CRIU's `files` have every inner connection, with no byte lost between its ends.
void check_inner_connections(const CriuFiles& files);

/// Closes every other connection in `files`. Of an inner one, it hands the receiver what has yet to
/// be sent: CRIU would send that before the receiver exists, and the kernel would answer with a
/// reset.
void mend_connections(CriuFiles& files);

/// After that, moves to the loopback address each connection whose own the calling thread's network
/// lacks, as on another host.
void move_homeless_connections(CriuFiles& files);

}  // namespace ckpt
