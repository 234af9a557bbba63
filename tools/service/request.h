#pragma once

#include <variant>

#include "core/encryption/key.h"
#include "core/job/verbs/check.h"
#include "core/job/verbs/migrate.h"
#include "core/job/verbs/recover.h"
#include "core/job/verbs/restore.h"
#include "core/job/verbs/resume.h"
#include "core/job/verbs/round.h"
#include "core/job/verbs/single_step.h"
#include "core/job/verbs/suspend.h"
#include "core/store/retention.h"
#include "core/store/tending.h"
#include "io/local_storage.h"
#include "tools/service/hooks.h"

// All that ckpt can be asked to do. Each verb is its options, with the locations that the service
// resolves for it. kName is what hooks and metrics call it.
namespace ckpt::service {

/// Marks a verb that may have something to undo, and so runs in a detached worker.
struct InWorker {};

/// Marks one of those that starts with a running job, and is undone if its worker dies. The others
/// are the job's way back.
struct PausesJob : InWorker {};

struct SaveJob : SaveOptions, PausesJob {
  static constexpr const char* kName = "save";
  Location to;
  std::optional<Location> parent;
  bool replace = false;
  std::optional<Round> round;  ///< Makes `to` a series.
};

/// Between two rounds of a series: the reading that the next would otherwise wait for.
struct CheckParent : InWorker {
  static constexpr const char* kName = "check-parent";
  Location series;
};

/// What a supervisor does to its series' record.
struct TendSeries {
  static constexpr const char* kName = "tend-series";
  Location series;
  Writer writer;
  Tending tending;
};

struct RestoreJob : RestoreOptions, InWorker {
  static constexpr const char* kName = "restore";
  Location from;
  SiteChoice site;
  /// If there are any, `from` is a series, and the first of these that is whole is taken.
  std::vector<std::uint64_t> members;
};

struct SuspendJob : SuspendOptions, PausesJob {
  static constexpr const char* kName = "suspend";
};

/// `suspend --keep-context`
struct ParkJob : InWorker {
  static constexpr const char* kName = "suspend";
  pid_t pid = 0;
};

struct ResumeJob : ResumeOptions, InWorker {
  static constexpr const char* kName = "resume";
};

struct RecoverJob : RecoverOptions, InWorker {
  static constexpr const char* kName = "recover";
};

struct MigrateJob : MigrateOptions, PausesJob {
  static constexpr const char* kName = "migrate";
  Location to;
};

struct Check : CheckOptions {
  static constexpr const char* kName = "check";
  std::optional<Location> to;  ///< A peer without a name stands for a migration.
  std::optional<Location> from;
};

struct Status {
  static constexpr const char* kName = "status";
  pid_t pid = 0;  ///< 0 for every job.
};

/// What NVIDIA's cuda-checkpoint offers.
struct DriverCall : StepOptions {
  static constexpr const char* kName = "cuda-checkpoint";
  enum class Other { kToggle, kGetState, kGetThread };
  std::variant<Other, DriverStep> action;
};

struct Inspect {
  static constexpr const char* kName = "inspect";
  Location from;
};

struct Verify {
  static constexpr const char* kName = "verify";
  Location from;
};

struct Copy : InWorker {
  static constexpr const char* kName = "copy";
  Location from;
  Location to;
  bool replace = false;
};

struct List {
  static constexpr const char* kName = "list";
  Location from;
  std::vector<KeyValue> labels;
};

struct Delete {
  static constexpr const char* kName = "delete";
  Location from;
  bool is_recursive = false;  ///< Every series in `from`.
};

struct Prune : List {
  static constexpr const char* kName = "prune";
  Retention retention;
};

struct Keygen {
  static constexpr const char* kName = "keygen";
  Path file;
};

struct Serve {
  static constexpr const char* kName = "serve";
  PeerAddress listen;
  Path directory;
  bool allows_restore = false;
  std::optional<Path> read_key_file;
  std::optional<PeerAddress> metrics_address;
};

struct Arbitrate {
  static constexpr const char* kName = "arbiter";
  std::optional<Path> socket;
};

using Verb = std::variant<Status, SaveJob, RestoreJob, SuspendJob, ParkJob, ResumeJob, RecoverJob,
                          MigrateJob, Check, DriverCall, Inspect, Verify, Copy, List, Delete, Prune,
                          Keygen, Serve, CheckParent, TendSeries, Arbitrate>;

/// The options that every verb takes.
struct Settings : Tuning {
  unsigned threads = 0;  ///< 0: as many as there are usable cores.
  IoMode io = IoMode::kAuto;
  std::optional<Path> criu;
  Credentials credentials;
  Duration peer_timeout = std::chrono::seconds(60);
  std::optional<Path> encrypt_key_file;
  std::optional<Key> encrypt_key;  ///< Read once, since the file may be a pipe.
  std::optional<Path> cache;       ///< For what a restore reads from a bucket or a peer.
  std::optional<std::uint64_t> cache_bytes;
  std::optional<Path> metrics_file;
  std::optional<Path> trace;
  Hooks hooks;
  bool shows_progress = false;  ///< On standard error, if that is a terminal.
};

struct Request {
  Verb verb;
  Settings settings;

  const char* name() const;
  template <typename Mark>
  bool is() const {
    return std::visit([]<typename V>(const V&) { return std::is_base_of_v<Mark, V>; }, verb);
  }
  /// The process that the verb is about, if it names one.
  std::optional<pid_t> pid() const;
  /// A snapshot goes to standard output, which is then no place for anything else.
  bool writes_to_pipe() const;

  /// Fills in the settings that were not given from their variables, and reads the encryption key.
  void apply_environment();

  /// Throws a kUsage error for options that exceed a limit, or make no sense together.
  void validate() const;
};

}  // namespace ckpt::service
