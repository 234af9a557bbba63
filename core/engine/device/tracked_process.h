#pragma once

#include "core/engine/device/chunk_transfer.h"
#include "core/engine/device/hold_plan.h"
#include "core/engine/device/holder.h"
#include "core/engine/device/side/side_drain.h"
#include "core/engine/gpu_job.h"

namespace ckpt {

/// DeviceMover's steps for the tracked memory of one process. The driver must be running it,
/// as opposed to locked. Each step may run on another thread, and ends soon after `give_up` is set.
class TrackedProcess {
 public:
  /// Waits for what an earlier ckpt left the tracker doing. `cpus` are those near its GPUs.
  TrackedProcess(Pipeline& pipeline, const CudaProcess& process, TrackerLink link,
                 std::uint32_t stream, const cpu_set_t& cpus, const std::atomic<bool>& give_up);

  const CudaProcess& process() const { return process_; }
  std::uint32_t stream() const { return stream_; }
  const cpu_set_t& cpus() const { return cpus_; }
  tracker::Status status() const { return link_.status(); }
  /// Its memory is off the job's addresses, and still on the card.
  bool is_held() const;
  /// Only a store has its bytes.
  bool is_external() const;
  /// Of the stream that evict() has written, or will have by drain_late().
  std::uint64_t stream_bytes() const { return stream_bytes_; }
  /// The GPUs of that stream, as StreamInfo has them.
  const std::vector<GpuUse>& stream_parts() const { return stream_parts_; }
  /// Whether ckpt may have a context on its GPUs while it runs.
  bool bears_company() const;
  bool has_kernels() const { return has_kernels_; }
  bool has_late_chunks() const { return hold_.has_value(); }

  /// Loads the kernels too, if the job's work lets it within `patience`.
  void prepare(const CheckpointPlan& plan, Duration patience);
  /// How many chunks the plan's late store will lack, on the high side. It looks only if the job's
  /// work lets it within `patience`, and then ends the session.
  std::size_t estimate_new_chunks(const CheckpointPlan& plan, Duration patience);
  /// Has the process wait for `visit` when it runs out of memory, here and after resume().
  void host(const std::shared_ptr<Visit>& visit);
  /// Gets a SideDrain of up to `slots` ready for evict(), if that can be done.
  void prepare_side_drain(std::size_t slots);
  /// False if the job's GPU work has been in the way for `patience`. It must succeed before
  /// pause().
  bool load_kernels(Duration patience);
  /// While the process runs. Does nothing until load_kernels() has succeeded.
  void store_ahead(const CheckpointPlan& plan, const std::function<bool()>& is_enough);
  /// Makes `stream` and `extents` list the records in `store` of the chunks that store_ahead() has
  /// found unchanged, or seen only once. They get no hashes.
  void list_steady_chunks(const ChunkStore& store, StreamInfo& stream,
                          std::vector<Extent>& extents) const;
  /// Blocks its launches, but for one with `step`. Returns whether its GPU work has finished.
  bool settle(bool step);
  /// False if the job's calls did not finish within `patience`. It then runs.
  bool pause(Duration patience);
  /// While paused: its zeros and repeats.
  std::uint64_t count_blank_bytes();
  /// Lets go of other processes' memory, which must come before their evict().
  void detach();
  /// Takes the memory from the job, once its bytes are safe. `sharers` processes use its GPUs. A
  /// copy to RAM may take `threads`. Only a process that `is_alone` gets shadows.
  void evict(const CheckpointPlan& plan, unsigned threads, unsigned sharers, bool is_alone);

  /// Gets ready for an external stream, while the driver is busy.
  void expect_chunks();
  /// Once the driver has restored it: see repair_preemption().
  std::optional<Blocker> restore_preemption(bool has_company);
  /// Gives it what it can use of `blocks`, to save bring_back() their reading. Never throws.
  void take_blocks(FilledBlocks blocks, const GpuMap& map);
  /// Gives the job its memory again, checked. `chunks` is needed only if it is external.
  void bring_back(const StoredChunks* chunks, unsigned threads);
  /// Undoes detach(), after the bring_back() of `all`, which may each do this at the same time.
  /// What a process that has died had lent stays unmapped.
  void attach(std::span<TrackedProcess* const> all);
  /// Lets the job's calls go on, unless it lacks some memory.
  void resume();
  /// Stores the shadows, and returns once ckpt has nothing on the GPU that the tracker cannot free.
  void drain_late(const CheckpointPlan& plan);
  /// Waits for the side drain's writes, if there is one. The process may have ended.
  void finish_late(const Tick& tick);
  /// Leaves the job as it is, with nothing of ckpt's in it.
  void leave();

 private:
  ChunkTransfer transfer() {
    return {pipeline_, link_, table_, process_.id.pid, stream_, give_up_};
  }
  TrackerLink::Answer call_in_turn(const tracker::Request& request,
                                   std::span<const int> descriptors = {});
  std::optional<HoldPlan> plan_to_hold(const CheckpointPlan& plan, unsigned sharers, bool is_alone);
  void give_to_holder();
  void take_back_from_holder();
  void call_once_there_is_room(const tracker::Request& request,
                               std::span<const int> descriptors = {});

  Pipeline& pipeline_;
  Trace& trace_ = pipeline_.monitor().trace();
  CudaProcess process_;
  TrackerLink link_;
  const std::uint32_t stream_;
  const cpu_set_t cpus_;
  const std::atomic<bool>& give_up_;
  std::mutex turn_;
  bool has_kernels_ = false;
  bool has_launch_limit_ = false;
  std::unique_ptr<Holder> holder_;
  ChunkTable table_;
  std::optional<HoldPlan> hold_;
  std::uint64_t stream_bytes_ = 0;
  std::vector<GpuUse> stream_parts_;
  std::set<SampledChunk> sampled_;    // by the last store_ahead()
  std::vector<SampledChunk> steady_;  // those of them that the one before had seen too
  std::set<std::uint32_t> taken_;     // chunks, by take_blocks()
  std::future<std::unique_ptr<SlotRing>> ring_;
  std::weak_ptr<Visit> visit_;
  std::unique_ptr<SideDrain> side_;  // uses `table_`
};

}  // namespace ckpt
