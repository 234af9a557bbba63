#pragma once

#include "core/job/context.h"
#include "core/store/snapshot_ref.h"

namespace ckpt {

struct SaveOptions {
  pid_t pid = 0;
  std::optional<Path> parent;  ///< Only for a destination on this host.
  bool stop = false;
  bool trial = true;  ///< Before it ends the job, make sure that CRIU can restore it.
  bool replace = false;
  Compression compression = Compression::kAuto;
  std::optional<Path> spool;
  PauseOptions pause;
  std::vector<Path> files;
  std::vector<KeyValue> labels;
  std::optional<ProcessId> only_process;  ///< Refuse if `pid` is not this one.
  std::string parent_address;             ///< As CreateOptions::parent.
  bool without_layer = false;             ///< A container's engine saves its files itself.
  /// With `stop`: for how long its connections to the outside wait for a restore.
  std::optional<Duration> keep_connections;
  bool stops_later = false;  ///< It is the first of a series whose last is to have `stop`.
};

/// `ckpt save`. If it throws kUndone or kRefused, the job runs as before.
void save(const Context& context, SnapshotRef& destination, const SaveOptions& options);

}  // namespace ckpt
