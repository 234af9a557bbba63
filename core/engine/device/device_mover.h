#pragma once

#include <atomic>

#include "core/engine/gpu_job.h"
#include "core/gpu/reservation.h"

// Where tracked memory is during a command. The tracker's kernels read and write pinned host memory
// that storage uses in place, so they need no GPU memory of their own.
//
// If the job leaves the GPU, its memory is freed only after all its chunks are in RAM or written.
// A failure before then needs no more than opening the gate.
//
// In a plain save, a Holder keeps the memory on the card. The driver cannot checkpoint imported
// memory, so on the way back each allocation is copied to new memory. The old memory of those that
// have changed stays as a shadow, and is stored while the job runs. Where shadows have no room, a
// SideDrain pins RAM for as many chunks as a sample shows to be new, and works beside the driver:
//
//   job     runs | hash | driver's checkpoint | CRIU | driver's restore | takes it back | runs
//   worker  pins        | encodes on the GPU, and copies to pinned RAM ---------|         | stores
//
// A restore does the reverse, with a SideFill:
//
//   job     | CRIU | driver's restore | takes the blocks | decodes the rest | hashes all | runs
//   worker  | fills blocks | leaves the GPU
//
// The worker stops filling when CRIU is done, because copies to the GPU slow the driver's step. If
// the snapshot is not in RAM, it goes on during that step, to keep the storage busy. It takes its
// room under the lock that a restore holds for that step, so it never takes what another command
// has counted on. No gate opens until its context has gone. If a chunk from a block has the wrong
// hash, all such chunks are read again before the snapshot counts as damaged.
namespace ckpt {

class SideFill;
class TrackedProcess;

/// Of one process's tracked memory on one GPU.
struct EvictedBytes {
  std::uint64_t absent = 0;  ///< What the process lacks.
  std::uint64_t held = 0;    ///< The part of that which a holder keeps on the card.
};

/// About how much of a job's memory could be stored while the job runs on.
struct LateEstimate {
  std::uint64_t shadow_bytes = 0;  ///< What has room to wait on the GPU.
  /// What a SideDrain would take, if there is room for its context and a use for it. It may yet
  /// fail, and leave all but the shadows to the plan's other store.
  std::uint64_t side_bytes = 0;
};

/// Moves the tracked memory of a job that was started with `ckpt run --track`, by way of the
/// tracker in each process. It takes none of the driver's steps, and the driver must not have the
/// processes locked while it works. Of n processes, the one whose image is stream i has its tracked
/// memory in stream n + i.
///
///   arm, pause, detach, evict    The job has no tracked memory, and its CUDA calls wait.
///   bring_back, resume, disarm   The job runs.
///
/// Its state is in the job, so a mover in another ckpt can take the second row from any point.
/// Processes that have died or have no tracker are passed over. Use it from one thread.
class DeviceMover {
 public:
  /// Keeps the references.
  DeviceMover(Pipeline& pipeline, GpuJob& job);
  DeviceMover(const DeviceMover&) = delete;
  DeviceMover& operator=(const DeviceMover&) = delete;
  ~DeviceMover();

  /// The processes whose gates are closed.
  std::vector<CudaProcess> paused() const;
  EvictedBytes evicted(const CudaProcess& process, const GpuUse& use) const;
  LateEstimate estimate_late_chunks(const Inventory& inventory) const;
  /// The tracked memory that only a store has.
  std::vector<ExternalStream> external_streams() const;

  /// Gets ready while the job still runs, and notes in the job any holders that it starts. The
  /// plan's stores must outlive the mover.
  void arm(const CheckpointPlan& plan);
  /// Gives the plan's store what it can while the job runs, until `is_enough`, which any thread may
  /// call. evict() then moves only what has changed since.
  void store_ahead(const std::function<bool()>& is_enough);
  /// Adds to `manifest` the job's streams, and returns for those of tracked memory the records in
  /// `store` that the job seems not to change. Another host can fill its GPUs from those.
  std::vector<Extent> list_steady_chunks(const ChunkStore& store, Manifest& manifest) const;
  /// Closes the gates, and has `finish_gpu_work` wait for as long as it is told. Either may time
  /// out on a call that a gate blocks. Then `let_run` undoes both, with resume(), and this tries
  /// again with more patience. A `timeout` of 0 is no limit.
  void pause(Duration timeout, const std::function<bool(Duration)>& finish_gpu_work,
             const std::function<void()>& let_run);
  /// While paused: the zeros and repeats among the tracked memory, which evict() need not move.
  std::uint64_t count_blank_bytes();
  /// Has the processes unmap what they have borrowed from each other, so that each allocation is
  /// its lender's alone. Returns those that share memory.
  std::vector<pid_t> detach(const Tick& tick);
  /// Takes the memory from the job, once its bytes are in RAM, written, or with a holder.
  void evict(const Tick& tick);
  /// Appends the streams of evict() to those of the images.
  void add_streams(std::vector<StreamInfo>& streams) const;

  /// Where the external streams are. `chunks` must outlive the mover.
  void read_from(const StoredChunks& chunks) { chunks_ = &chunks; }
  /// Has bring_back() take from `fill` what that has of them by then.
  void take_from(std::unique_ptr<SideFill> fill);
  /// Call it before the driver's step. What such a fill has of the room that the job needs.
  FilledRoom yield_to_driver(const Tick& tick);
  /// Starts to set up their buffers, to save bring_back() that time.
  void expect_chunks();
  /// Gives the `usable` processes their memory again, checked, and maps what they had borrowed.
  /// Adds a blocker for each whose preemption could not be repaired.
  void bring_back(const std::vector<CudaProcess>& usable, const Tick& tick,
                  Blockers& unpreemptible);
  /// Opens the gates of the processes that have all their memory.
  void resume();
  /// Whether evict() has left chunks on the GPU, which the streams still lack.
  bool has_late_chunks() const;
  /// Puts them in the plan's late store while the job runs, or at least takes them off the GPU.
  void store_late_chunks(const Tick& tick);
  /// Waits for the rest, which needs nothing of the job.
  void finish_late_chunks(const Tick& tick);
  /// Ends the sessions with the trackers.
  void disarm();

 private:
  /// The living processes that have a tracker.
  std::vector<TrackedProcess*> tracked() const;
  /// Runs `step` for each of tracked() at once, and waits for all.
  void for_each_tracked(const Tick& tick, const std::function<void(TrackedProcess&)>& step);
  /// The same, and returns whether it was true for all.
  bool all_tracked(const std::function<bool(TrackedProcess&)>& step);
  void prepare_side_drains();
  void settle(Clock::time_point deadline);
  /// Loading a kernel and unpinning memory wait for a process's work and delay its launches, which
  /// another rank's work may need. So only a process that is alone does either while it runs.
  bool is_alone() const { return job_.processes.size() == 1 && !job_.has_other_nodes; }
  Duration patience_while_running() const;
  unsigned threads_for(const TrackedProcess& process) const;

  Pipeline& pipeline_;
  GpuJob& job_;
  const Tick heed_cancellation_ = [this] { pipeline_.cancellation().throw_if_requested(); };
  CheckpointPlan plan_;
  std::atomic<bool> give_up_ = false;
  // By stream, and null without a tracker. They are looked for late, since a restore's processes
  // do not exist at first.
  mutable std::map<std::uint32_t, std::unique_ptr<TrackedProcess>> tracked_;
  const StoredChunks* chunks_ = nullptr;
  std::unique_ptr<SideFill> fill_;
};

}  // namespace ckpt
