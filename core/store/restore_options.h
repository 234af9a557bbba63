#pragma once

#include "core/base/file.h"
#include "core/base/units.h"
#include "core/format/manifest.h"

// How a job is to come back. The command line fills this in, a migration sends it to its peer, and
// the restore reads it.
namespace ckpt {

struct Redirections {
  std::optional<Path> standard_output;
  std::optional<Path> standard_error;
  /// The caller stays in the foreground. Otherwise the job would take input from its shell.
  bool share_input = false;
  /// This command's standard streams are no concern of the job's, which gets /dev/null instead.
  bool detached = false;
  bool discards_logs = false;
  /// The job's standard output and error become this command's, even if they were files.
  bool shares_output = false;
};

struct Signal {
  int number = 0;  ///< 0 for none.
};

/// What the job is told about its restore. See docs/replicas.md.
struct NewIdentity {
  std::vector<KeyValue> values;
  Signal signal;  ///< For the top process.
  /// That of a new container, with any bytes. It replaces all the values of earlier restores.
  std::optional<std::vector<KeyValue>> environment;
};

struct RestoreOptions {
  bool clone = false;  ///< Beside a running original.
  std::optional<Path> network;
  std::vector<std::string> gpus;  ///< By number or UUID. With none, ckpt chooses.
  Redirections redirections;
  std::optional<Path> pid_file;
  NewIdentity identity;
  bool replaces_files = false;      ///< Those that differ from the snapshot's copies.
  std::optional<Duration> timeout;  ///< How long it may go without progress; 0 is no limit.
};

}  // namespace ckpt
