#pragma once

#include "core/engine/device/tracked_process.h"
#include "core/engine/stream_engine.h"

namespace ckpt {

/// For jobs started with `ckpt run --track`. The tracker in each process moves the big allocations
/// itself, and the stream engine takes the small rest. Of n processes, the one whose image is
/// stream i has its tracked memory in stream n + i.
///
/// The tracker needs the driver, so until the memory has gone, and from when it starts to come
/// back, it is the tracker's gate and not the driver's lock that keeps the job off the GPU.
///
/// Shared memory is its exporter's. The others let go of it before any process gives memory up, and
/// map it again before any runs.
class DeviceEngine final : public StreamEngine {
 public:
  using StreamEngine::StreamEngine;

  std::string_view name() const override;
  bool can_share() const override { return true; }
  std::optional<std::uint64_t> bytes_to_save_late(const Inventory& inventory) const override;

  void arm(const CheckpointPlan& plan) override;
  void store_ahead(const std::function<bool()>& is_enough) override;
  void lock(Duration timeout) override;
  std::vector<StreamInfo> checkpoint(const Tick& tick) override;
  std::vector<ExternalStream> external_streams() const override;

  void prefetch(const StoredChunks& chunks, std::span<const StreamInfo> streams,
                std::size_t window_bytes) override;
  void restore(const RestoreOptions& options) override;
  bool has_checked_all() const override;
  void unlock() override;
  bool has_late_chunks() const override;
  void save_late_chunks(const Tick& tick) override;
  void disarm() override;
  void expect_state(GpuState state) override;

 private:
  std::vector<HostLock> reserve_room(const std::vector<CudaProcess>& checkpointed,
                                     const GpuWait& wait) override;
  /// The living processes that have a tracker.
  std::vector<TrackedProcess*> tracked() const;
  /// Those whose gates are closed.
  std::vector<CudaProcess> paused() const;
  /// Runs `step` for each of tracked() at once, and waits for all.
  void for_each_tracked(const Tick& tick, const std::function<void(TrackedProcess&)>& step);
  void despite_deaths(std::exception_ptr& death, const std::function<void()>& step);
  void bring_back_tracked(const RestoreOptions& options, Blockers& unpreemptible);
  bool load_kernels(Duration patience, const Tick& tick);
  void settle(Clock::time_point deadline, const Tick& tick);
  bool try_to_quiesce(Duration patience, const Tick& tick);
  void detach_shared_memory(const Tick& tick);
  /// Loading a kernel and unpinning memory wait for a process's work and hold up its launches,
  /// which another rank's work may need. So only one that is alone does either while it runs.
  bool is_alone() const { return job_.processes.size() == 1; }
  unsigned threads_for(const TrackedProcess& process) const;

  std::atomic<bool> give_up_ = false;
  // By stream, and null without a tracker. They are looked for late, since a restore's processes
  // do not exist at first.
  mutable std::map<std::uint32_t, std::unique_ptr<TrackedProcess>> tracked_;
  const StoredChunks* chunks_ = nullptr;
  std::optional<std::vector<HostLock>> room_;
  Duration lock_timeout_{0};
  bool is_armed_ = false;
  bool has_checked_tracked_ = false;
};

}  // namespace ckpt
