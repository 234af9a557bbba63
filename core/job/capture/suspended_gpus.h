#pragma once

#include "core/job/capture/gpu_pause.h"

namespace ckpt {

/// The steps of a GpuPause for a job that is suspended, and stays so. They leave the GPUs alone.
/// What the job has in its RAM is dumped with the rest of that, and what it has in a directory is
/// copied into the snapshot.
class SuspendedGpus final : public GpuPause {
 public:
  /// The survey must have the suspension.
  SuspendedGpus(const Context& context, Survey& survey, Journal& journal);

  void arm(const CheckpointPlan& plan) override;
  void lock() override { paused_at_ = Clock::now(); }
  std::vector<StreamInfo> checkpoint() override { return streams_; }
  std::optional<Error> restore(const StoredChunks& chunks,
                               std::span<const StreamInfo> streams) override;

 private:
  std::vector<StreamInfo> streams_;
};

}  // namespace ckpt
