#pragma once

#include <functional>
#include <map>

#include "core/base/blockers.h"
#include "core/gpu/cuda_process.h"
#include "core/pipeline/chunk_store.h"

// What the driver's cycle and the movers of memory have in common.
namespace ckpt {

/// Called every poll interval during a long step. It may throw to give the step up, and may be
/// null.
using Tick = std::function<void()>;

/// A job's CUDA processes, and where a restore is to put them.
struct GpuJob {
  std::vector<CudaProcess> processes;
  GpuMap map;
  /// Another tool has had the driver lock them, so their trackers cannot carry out commands.
  bool is_locked = false;
  std::string objection;  ///< To a faster engine, if ckpt has fallen back from one.
  Tolerance tolerance;    ///< For what goes wrong only as the job comes back.
  std::map<std::uint32_t, cpu_set_t> near_cpus;  ///< By stream.
  bool has_other_nodes = false;                  ///< Their GPU work may wait for that of these.

  std::vector<CudaProcess> living() const;
  /// Runs the pipeline, and later the movers' helpers, near the job's GPUs.
  void place_near(const Inventory& inventory, Pipeline& pipeline);
  /// Empty before place_near(), or if the host does not tell.
  cpu_set_t cpus_near(const CudaProcess& process) const;
};

/// The streams of the processes' images, by their numbers, and empty.
std::vector<StreamInfo> image_streams_of(const GpuJob& job);

/// Waits for every node of the job to vote, and returns the bits that they have all set.
using Vote = std::function<unsigned(unsigned bits)>;
/// In a vote: the node has no GPU work left, and starts none. The lower bits are Settling's.
inline constexpr unsigned kPausedBit = 8;

/// Where the next checkpoint is to go.
struct CheckpointPlan {
  /// Null for the job's own RAM. An engine that cannot stream always uses that.
  ChunkStore* store = nullptr;
  std::string snapshot_id;   ///< Of the snapshot that `store` writes.
  bool keep_buffer = false;  ///< In RAM: keep that memory after the restore, for the next time.
  bool spare_cores = false;  ///< The job waits for a slower stage in any case.
  /// If the job is to run on: the snapshot's own store, which may be slow or far away. What stays
  /// on the GPU meanwhile needs no safe copy, so a mover may put it here instead, and later.
  ChunkStore* late_store = nullptr;
  std::uint64_t late_ram_bytes = 0;  ///< What it may pin for chunks on their way to `late_store`.
  bool compress = true;              ///< On the GPU, where that costs no time.
  Vote vote;  ///< Null unless the job has other nodes, whose ranks must pause with these.
};

/// What a checkpoint has taken off the GPU.
struct Checkpoint {
  std::vector<StreamInfo> streams;  ///< By their numbers. One is empty if its bytes are in the job.
  /// Null if the streams are complete. Otherwise it puts their other chunks in the plan's late
  /// store. Call it once, after the engine's unlock() and before its disarm().
  std::function<void(const Tick&)> store_late_chunks;
  /// Null likewise. It waits for the chunks that store_late_chunks has left on their way from RAM,
  /// and needs the engine, but not the job.
  std::function<void(const Tick&)> finish_late_chunks;
};

/// GPU state that a living process lacks, and must be given from outside.
struct ExternalStream {
  pid_t pid = 0;
  std::uint32_t stream = 0;
  std::uint64_t bytes = 0;
  std::uint64_t chunk_count = 0;
  std::string snapshot_id;  ///< Of the snapshot that has it.
};

/// Runs `step`. If a process dies in it, returns true and leaves that kDied error in `death`, so
/// that the caller can look after the other processes first. Any other error is thrown.
bool note_death(std::exception_ptr& death, const std::function<void()>& step);

}  // namespace ckpt
