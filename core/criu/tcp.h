#pragma once

#include <string>
#include <vector>

#include "core/criu/pages.h"

// CRIU keeps all of a job's TCP connections or none. ckpt keeps those with both ends in the job.
namespace ckpt {

inline bool is_tcp_stream_file(const std::string& name) { return name.starts_with("tcp-stream-"); }

/// Throws unless CRIU's `files` have every inner connection, with no byte lost between its ends.
/// They need to include files.img, and the start of each TCP stream file.
void check_inner_connections(const CriuFiles& files);

/// CRIU's files.img, with every other connection closed.
std::vector<std::byte> without_outer_connections(Bytes file_table);

}  // namespace ckpt
