#pragma once

#include "core/job/context.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

struct SaveOptions {
  pid_t pid = 0;
  std::string parent;  ///< As CreateOptions::parent.
  bool stop = false;
  bool trial = true;  ///< Before it ends the job, make sure that CRIU can restore it.
  bool replace = false;
  Compression compression = Compression::kAuto;
  std::optional<Path> spool;
  PauseOptions pause;
  std::vector<Path> files;
  std::vector<KeyValue> labels;
  std::optional<ProcessId> only_process;  ///< Refuse if `pid` is not this one.
  bool without_layer = false;             ///< A container's engine saves its files itself.
  /// With `stop`: for how long its connections to the outside wait for a restore.
  std::optional<Duration> keep_connections;
  bool stops_later = false;  ///< It is the first of a series whose last is to have `stop`.
};

/// `ckpt save`. If it throws kUndone or kRefused, the job runs as before.
void save(const Context& context, const SnapshotRef& destination, const SaveOptions& options);

}  // namespace ckpt
