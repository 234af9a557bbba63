#pragma once

#include "core/job/preflight/survey.h"

namespace ckpt {

/// The steps that take a job off its GPUs and put it back, in order. None is undone when this is
/// destroyed: that is for a rollback. For a job without CUDA they only time the pause.
class GpuPause {
 public:
  /// Chooses the engine, and keeps the references. It does not touch the job.
  GpuPause(const Context& context, Survey& survey, Journal& journal)
      : GpuPause(context, survey, journal,
                 context.engines.choose(
                     context.tuning.engine,
                     {.processes = survey.cuda, .has_other_nodes = survey.has_other_nodes},
                     survey.inventory)) {}
  virtual ~GpuPause() = default;

  /// Readies the engine, or a slower one, and reports which. The job still runs.
  virtual void arm(const CheckpointPlan& plan);
  /// The pause begins. Notes in the survey and the journal what the job now holds, and refuses if
  /// it could not come back.
  virtual void lock();
  /// Frees the GPUs, and returns the streams of their state.
  virtual std::vector<StreamInfo> checkpoint();
  /// Lets the job run on, and then saves what had stayed on the GPU. `chunks` must outlive this.
  /// Returns why the job does not run, if the snapshot is whole all the same.
  virtual std::optional<Error> restore(const StoredChunks& chunks,
                                       std::span<const StreamInfo> streams);

  /// Whether a part of the state can be saved only by restore().
  bool has_late_chunks() const { return store_late_chunks_ != nullptr; }
  /// Waits for what restore() has left on its way from RAM to the late store.
  void finish_streams();
  /// Reports the pause as ending now.
  void report_pause() const;
  GpuEngine& engine() { return *engine_; }

 protected:
  GpuPause(const Context& context, Survey& survey, Journal& journal,
           std::unique_ptr<GpuEngine> engine)
      : context_(context), survey_(survey), journal_(journal), engine_(std::move(engine)) {}

  const Context& context_;
  Survey& survey_;
  Clock::time_point paused_at_;

 private:
  void let_other_nodes_pause() const;
  void narrow_hidden_use();

  Journal& journal_;
  std::unique_ptr<GpuEngine> engine_;
  Vote vote_;
  std::function<void(const Tick&)> store_late_chunks_;  // null once nothing is left on the GPU
  std::function<void(const Tick&)> finish_late_chunks_;
  bool is_streaming_ = false;
};

}  // namespace ckpt
