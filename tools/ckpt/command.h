#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/encryption/key.h"
#include "core/job/context.h"
#include "core/process/resources.h"
#include "core/store/location.h"
#include "io/local_storage.h"
#include "tools/ckpt/result.h"

namespace ckpt {

struct Signal {
  int number = 0;
};

/// The parsed options. Each command names those of the first group that it takes, and makes its
/// verb's options from them; all commands accept the second group.
struct Arguments {
  std::optional<pid_t> pid;
  std::optional<Location> to;
  std::optional<Location> from;
  std::optional<Path> path;  ///< Where nothing but a path on this host will do.
  std::optional<Location> parent;
  std::optional<PeerAddress> listen;
  std::optional<Path> pid_file;
  std::optional<Path> standard_output;
  std::optional<Path> standard_error;
  std::optional<Path> network;
  std::optional<Path> arrival;
  std::vector<std::string> gpus;
  bool clone = false;
  bool stop = false;
  bool force = false;
  bool wait = false;
  bool keep_buffer = false;
  bool precopy = false;
  bool allow_restore = false;
  bool no_trial = false;
  bool restore_files = false;
  bool dry_run = false;
  std::optional<Duration> timeout;
  std::optional<Duration> every;
  std::optional<Duration> keep_within;
  std::optional<Duration> keep_connections;
  std::optional<unsigned> keep;
  std::vector<Path> files;
  std::vector<KeyValue> labels;
  std::vector<KeyValue> values;
  Signal signal;
  std::optional<PeerAddress> metrics_address;
  std::optional<Path> read_key_file;
  /// Not options: the job of a series, whether that has had a snapshot of it, and whether its
  /// last is to end it.
  std::optional<ProcessId> process;
  bool has_saved = false;
  bool stops_at_end = false;
  /// Not options either: what the stand-in for CRIU has from a container's runtime.
  bool without_layer = false;
  std::optional<ContainerSite> container;

  PauseOptions pause;
  std::vector<ErrorId> allowed;
  Compression compression = Compression::kAuto;
  std::optional<Path> spool;
  std::optional<Path> criu;
  std::optional<std::uint64_t> host_memory;
  unsigned threads = 0;  ///< 0: as many as there are usable cores.
  IoMode io = IoMode::kAuto;
  Credentials credentials;
  Duration peer_timeout = std::chrono::seconds(60);
  VisibleGpus visible_gpus;
  std::optional<Path> metrics_file;
  std::optional<Path> encrypt_key_file;
  std::optional<Key> encrypt_key;  ///< Read at once, since the file may be a pipe.

  GpuChoice gpu_choice() const { return {gpus, visible_gpus}; }

  /// Then standard output is no place for results.
  bool writes_to_pipe() const { return to && to->kind == Location::Kind::kPipe; }
};

struct Parameter {
  enum class Need { kOptional, kRequired, kInternal };

  const char* name;  ///< "--flag", or a positional's name.
  std::variant<bool Arguments::*, std::optional<pid_t> Arguments::*,
               std::optional<Path> Arguments::*, std::vector<std::string> Arguments::*,
               std::optional<Location> Arguments::*, std::optional<PeerAddress> Arguments::*,
               std::optional<Duration> Arguments::*, std::optional<unsigned> Arguments::*,
               std::vector<Path> Arguments::*, std::vector<KeyValue> Arguments::*,
               Signal Arguments::*>
      target;
  const char* help;
  Need need = Need::kOptional;
};

inline std::vector<Parameter> operator+(std::vector<Parameter> first,
                                        const std::vector<Parameter>& more) {
  first.insert(first.end(), more.begin(), more.end());
  return first;
}

/// What a command runs with.
struct Services : Context {
  LocalStorage& disks;  ///< For `serve`.
};

struct Command {
  /// Whether a command may have something to undo, and so runs in a detached worker.
  enum class Kind { kLooks, kTouches };

  const char* name;
  const char* help;
  const char* example;
  Kind kind;
  std::vector<Parameter> parameters;
  /// Throws on failure.
  std::function<void(const Services& services, const Arguments& arguments, Result& result)> run;
};

Command save_command();
Command restore_command();
Command suspend_command();
Command resume_command();
Command recover_command();
Command status_command();
Command check_command();
Command inspect_command();
Command verify_command();
Command copy_command();
Command migrate_command();
Command serve_command();
Command keygen_command();
Command list_command();
Command delete_command();
Command prune_command();

/// `ckpt run`, which takes no options: `words` are what follows it. Returns only after its help.
void run_job(std::span<char*> words);

/// The options that say where and how a job is to come back.
std::vector<Parameter> restore_parameters();
/// Runs `use` on the snapshot that `from` stands for, and notes in `result` which that is.
void use_source(const Services& services, const Arguments& arguments, Result& result,
                const std::function<void(const SnapshotRef&)>& use);
RestoreSite site_of(const Arguments& arguments);
Arrival arrival_of(const Arguments& arguments);

}  // namespace ckpt
