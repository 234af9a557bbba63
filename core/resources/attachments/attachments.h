#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include "core/format/manifest.h"
#include "core/resources/sockets/sockets.h"

// The descriptors through which a job talks to the world: terminals, pipes, sockets and logs.
namespace ckpt {

/// Those in `tables` that CRIU cannot bring back by itself. A container's standard streams are its
/// runtime's, even while nobody has their other ends.
std::vector<Attachment> find_attachments(const DescriptorTables& tables, const JobSockets& sockets,
                                         bool is_container = false);

inline bool is_terminal(const std::string& path) {
  return path.starts_with("/dev/pts/") || path.starts_with("/dev/tty") || path == "/dev/console";
}
inline bool can_write(int flags) { return (flags & O_ACCMODE) != O_RDONLY; }
inline bool is_output(int fd) { return fd == STDOUT_FILENO || fd == STDERR_FILENO; }

}  // namespace ckpt
