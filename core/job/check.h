#pragma once

#include "core/job/restore.h"

namespace ckpt {

struct CheckRequest {
  std::optional<pid_t> pid;
  SnapshotRef* destination = nullptr;
  SnapshotRef* source = nullptr;
  RestoreRequest restore;
  Peer* target = nullptr;  ///< Where the job is to migrate to.
  Arrival arrival;
};

/// `ckpt check`: throws a refusal that lists every blocker, if there is any.
void check(const Context& context, const CheckRequest& request);

}  // namespace ckpt
