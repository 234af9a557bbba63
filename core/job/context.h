#pragma once

#include <optional>
#include <string>

#include "core/gpu/gpu_map.h"
#include "core/store/peer.h"

namespace ckpt {

enum class Engine { kAuto, kStream, kDriver };

/// Where a snapshot waits that is on its way elsewhere and does not fit in memory.
inline constexpr const char* kUsualDiskSpool = "/var/tmp";

/// The options that every command shares.
struct Settings {
  Engine engine = Engine::kAuto;
  Compression compression = Compression::kAuto;
  /// What ckpt may take for a spool, a rescue or reading ahead. Default: what can be spared.
  std::optional<std::uint64_t> host_memory;
  std::optional<Path> spool;
  std::optional<Path> criu;
  Duration lock_timeout = std::chrono::seconds(30);
  Duration wait_for_gpu{0};
  GpuChoice gpus;
};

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

  void note_sizes(const Manifest& manifest) {
    raw_bytes = manifest.raw_bytes();
    stored_bytes = manifest.stored_bytes();
    shared_bytes = manifest.shared_bytes();
  }
};

/// What an operation on a job works with.
struct Context {
  const Settings& settings;
  Pipeline& pipeline;
  Storage& storage;
  Report& report;
  ReachPeer reach_peer;

  Monitor& monitor() const { return pipeline.monitor(); }
  /// The host memory that this command may take, besides its fixed buffers.
  std::uint64_t memory_budget() const;
  /// How much of a GPU image to read ahead.
  std::size_t read_ahead_bytes() const;
};

}  // namespace ckpt
