#pragma once

#include "core/engine/gpu_engine.h"
#include "core/gpu/sharing.h"

namespace ckpt {

/// What --engine asks for.
enum class EngineChoice { kAuto, kStream, kDriver, kDevice };

/// Why --engine device cannot be had.
Blocker untracked_job(pid_t pid);
/// Why no other can be had.
Blocker needs_device_engine(pid_t pid);

/// What engines have left in one process.
struct EngineResidue {
  std::uint64_t kept_bytes = 0;   ///< RAM that is kept for the next checkpoint.
  std::uint64_t image_bytes = 0;  ///< The GPU state that an engine has taken off the GPU.
  bool is_external = false;       ///< That state is not in the process.
  pid_t driver_thread = 0;        ///< Known if it is external.
  bool is_gated = false;          ///< The tracker blocks its CUDA calls, whatever the driver says.
  bool has_reserve = false;  ///< The tracker has set aside the GPU memory that a restore needs.
  bool lacks_preemption = false;    ///< The driver has restored it, and unlock() would mend that.
  std::optional<Blocker> obstacle;  ///< What its tracker knows that a restore would do to it.
  std::uint64_t tracked_bytes = 0;
};

/// Decides which movers an engine is composed of. Use it from one thread.
class EngineFactory {
 public:
  virtual ~EngineFactory() = default;

  /// An engine for a job on its GPUs: the one asked for, or under `auto` the fastest that is safe
  /// with this driver. It says why if that is a slower one. Does not touch the job.
  virtual std::unique_ptr<GpuEngine> choose(EngineChoice choice, GpuJob job,
                                            const Inventory& inventory) = 0;
  /// Places and arms `engine`. If that fails under `auto`, says why and puts a slower one there.
  virtual void arm(std::unique_ptr<GpuEngine>& engine, EngineChoice choice,
                   const CheckpointPlan& plan, const Inventory& inventory) = 0;
  /// One that can bring these living processes back, whoever paused them and however far that got.
  virtual std::unique_ptr<GpuEngine> adopt(GpuJob job) = 0;
  /// One that can restore the job of `manifest`, whose processes do not exist yet.
  virtual std::unique_ptr<GpuEngine> for_snapshot(const Manifest& manifest, GpuJob job) = 0;

  /// Neither of these touches a process.
  virtual EngineResidue residue_in(pid_t pid) = 0;
  virtual TrackedSharing sharing_among(const std::vector<CudaProcess>& cuda) = 0;
};

/// All must outlive it and its engines.
std::unique_ptr<EngineFactory> make_engine_factory(GpuHost& host, Pipeline& pipeline,
                                                   const Tolerance& tolerance = {});

}  // namespace ckpt
