#pragma once

#include "core/job/group/council.h"
#include "core/os/fence.h"

namespace ckpt {

/// Keeps a node's connections silent while any node of the job reads or builds its own. It lets
/// them go when it is destroyed.
class LinkGuard {
 public:
  /// Keeps the reference.
  explicit LinkGuard(Council& council) : council_(council) {}

  void hold(std::span<const TcpEnds> connections) { fence_.hold(connections); }
  /// Returns when all nodes have let theirs go, so that the next packet of each gets its answer.
  void open();

 private:
  Council& council_;
  Fence fence_;
};

/// For a socket that CRIU has read and still holds. Until then the kernel only pretends to send its
/// data, which would then count as lost.
void let_send(pid_t pid, int fd);
/// For one that CRIU has built: has it ask its peer how far that has got, and so go on at once.
void ask_peer(pid_t pid, int fd);

}  // namespace ckpt
