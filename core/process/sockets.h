#pragma once

#include <sys/types.h>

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

/// A blocker for each address that is in use in the calling thread's network namespace.
std::vector<Blocker> taken_addresses(const std::vector<Listener>& listeners);

/// Whether that namespace has its loopback interface up.
bool has_loopback();

bool is_socket_file(const Listener& listener);

/// CRIU binds a restored socket's path anew. If a running job is listening there, this gives the
/// path back to that one when it is destroyed.
class KeptSocketFiles {
 public:
  explicit KeptSocketFiles(const std::vector<Listener>& listeners);
  KeptSocketFiles(const KeptSocketFiles&) = delete;
  KeptSocketFiles& operator=(const KeptSocketFiles&) = delete;
  ~KeptSocketFiles();

 private:
  std::vector<std::pair<Path, Path>> kept_;  // a second link, and the path
};

}  // namespace ckpt
