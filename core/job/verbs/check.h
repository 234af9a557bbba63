#pragma once

#include "core/job/context.h"
#include "core/process/resources.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

/// Each part that is given is checked.
struct CheckOptions {
  std::optional<pid_t> pid;
  EngineChoice engine = EngineChoice::kAuto;
  const SnapshotRef* destination = nullptr;
  std::optional<Peer> target;  ///< Where the job is to migrate to.
  Arrival arrival;
  const SnapshotRef* source = nullptr;
  RestoreSite site;
  GpuChoice gpus;
  std::vector<Path> files;
  bool trial = true;  ///< As SaveOptions::trial, for a save of the job that would end it.
};

/// `ckpt check`: throws a refusal that lists every blocker, if there is any.
void check(const Context& context, const CheckOptions& options);

}  // namespace ckpt
