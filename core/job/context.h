#pragma once

#include <optional>
#include <string>

#include "core/base/blockers.h"
#include "core/criu/criu.h"
#include "core/engine/engine_factory.h"
#include "core/job/journal/journal.h"
#include "core/os/privileges.h"
#include "core/resources/capture.h"
#include "core/resources/rebuild.h"
#include "core/store/places.h"

namespace ckpt {

/// What a command did. It is filled in along the way, so it is of use after a failure too.
struct Report {
  std::optional<pid_t> pid;
  std::optional<std::string> engine;
  std::optional<double> paused_seconds;
  std::optional<double> precopy_paused_seconds;
  std::optional<std::uint64_t> raw_bytes;
  std::optional<std::uint64_t> stored_bytes;
  std::optional<std::uint64_t> shared_bytes;
  std::optional<std::uint64_t> reused_bytes;
  std::optional<std::string> peer;  ///< Where the job has moved to; `pid` is then its PID there.
  std::vector<Blocker> warnings;
  std::optional<std::string> snapshot_id;
  std::optional<std::uint64_t> generation;
  std::optional<FileChanges> files;

  void note_sizes(const Manifest& manifest) {
    snapshot_id = manifest.id;
    raw_bytes = manifest.raw_bytes();
    stored_bytes = manifest.stored_bytes();
    shared_bytes = manifest.shared_bytes();
  }
};

/// The options that every verb takes.
struct Tuning {
  EngineChoice engine = EngineChoice::kAuto;
  Duration lock_timeout = std::chrono::seconds(30);
  Duration wait_for_gpu{0};
  Compression compression = Compression::kAuto;
  std::optional<Path> spool;
  /// What ckpt may take for a spool, a rescue or reading ahead. Default: what can be spared.
  std::optional<std::uint64_t> host_memory;
  std::vector<ErrorId> allowed;  ///< The differences that the user accepts.
  VisibleGpus visible_gpus;      ///< Those that a job may be put on.
};

/// All that a verb works with. What it is to do is in its own options.
struct Context {
  Pipeline& pipeline;
  Drafts& drafts;
  JournalStore& journals;
  GpuHost& gpus;
  EngineFactory& engines;
  Criu& criu;
  Places& places;
  Privileges privileges;
  const Tuning& tuning;
  Report& report;
  /// Whether a job's host memory may wait in RAM, to be stored after the pause.
  bool may_store_late = true;

  /// Whose warnings go to the report.
  Blockers blockers() const { return Blockers(cancellation(), {tuning.allowed, &report.warnings}); }
  /// Keeps the reference.
  CaptureScope capture_scope(const CaptureOptions& options, std::optional<Path> destination) const {
    return {pipeline, options, std::move(destination), tuning.lock_timeout, report.warnings};
  }
  Monitor& monitor() const { return pipeline.monitor(); }
  const Cancellation& cancellation() const { return pipeline.cancellation(); }
  /// The host memory that this command may take, besides its fixed buffers.
  std::uint64_t memory_budget() const;
  /// How much of a GPU image to read ahead.
  std::size_t read_ahead_bytes() const;
};

}  // namespace ckpt
