#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <set>
#include <vector>

#include "core/format/manifest.h"
#include "core/os/procfs.h"

// The descriptors through which a job talks to the world: terminals, pipes, sockets and logs.
namespace ckpt {

/// Those of the processes in `tree` that CRIU cannot bring back by itself.
std::vector<Attachment> find_attachments(const std::vector<pid_t>& tree);

/// What CRIU must be told to leave alone when it dumps.
std::set<std::string> external_resources(const std::vector<Attachment>& attachments);

inline bool can_write(int flags) { return (flags & O_ACCMODE) != O_RDONLY; }
inline bool is_output(int fd) { return fd == STDOUT_FILENO || fd == STDERR_FILENO; }

}  // namespace ckpt
