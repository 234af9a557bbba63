#pragma once

#include "core/job/capture/route.h"
#include "core/job/capture/trial.h"
#include "core/job/preflight/survey.h"

namespace ckpt {

/// The steps that take a job's processes into a store, in order. Destroying this lets them go.
class ProcessDump {
 public:
  /// Clears away what is harmless to change and in CRIU's way, starts CRIU, and names it in the
  /// journal. The job still runs. `with_trial`, capture() will throw unless CRIU can restore what
  /// it has dumped. With any bytes in `late`, the caller must release() and then store_late().
  /// Keeps the references.
  ProcessDump(const Context& context, Survey& survey, Journal& journal, bool with_trial,
              const LatePlan& late);
  /// Throws if CRIU cannot run on this host.
  void wait_until_ready() { dump_->wait_until_ready(); }
  /// Freezes the job, whose GPUs must be free, and stores its processes and what `captures` take.
  /// Returns the snapshot's manifest, in which their streams follow `gpu_streams`. The job stays
  /// frozen. If this throws, destroy `captures` before this.
  Manifest capture(Route& route, Shares<Capture>& captures, std::vector<StreamInfo> gpu_streams);
  /// What the job held at capture().
  const JobResources& frozen() const { return resources_; }

  /// Thaws the job, and waits for CRIU to end.
  void release() { dump_->release(); }
  /// Gives the route's late store the host memory that has waited in RAM.
  void store_late();

 private:
  void prepare_processes() const;
  void start_criu();
  void freeze_with_retries(ChunkStore& store, std::vector<StreamInfo>& streams);

  const Context& context_;
  Survey& survey_;
  Journal& journal_;
  const bool with_trial_;
  const LatePlan late_;
  Path directory_;
  JobResources resources_;
  std::unique_ptr<CriuDump> dump_;
  std::optional<TrialRestore> trial_;
};

}  // namespace ckpt
