#pragma once

#include "core/job/capture/trial.h"
#include "core/job/preflight/survey.h"

namespace ckpt {

/// The steps that take a job's processes into a store, in order. Destroying this lets them go.
class ProcessDump {
 public:
  /// Keeps the references, and does nothing yet.
  ProcessDump(const Context& context, Survey& survey, Journal& journal)
      : context_(context), survey_(survey), journal_(journal) {}

  /// Clears away what is harmless to change and in CRIU's way, starts CRIU, names it in the
  /// journal, and reads the files that a restore may have to compare. The job still runs.
  /// `with_trial`, capture() will throw unless CRIU can restore what it has dumped.
  void start(bool with_trial = false);
  /// Throws if CRIU cannot run on this host.
  void wait_until_ready() { dump_->wait_until_ready(); }
  /// Waits until the job allows a snapshot, and keeps it so until release().
  void wait_for_consent(Duration timeout);
  /// Freezes the job, whose GPUs must be free, and stores its processes and shared files. Returns
  /// the snapshot's manifest, in which their streams follow `gpu_streams`. The job stays frozen.
  Manifest capture(ChunkStore& store, std::vector<StreamInfo> gpu_streams);
  /// Thaws the job, and waits for CRIU to end.
  void release() {
    dump_->release();
    holds_.clear();
  }
  /// What the job held when capture() froze it.
  const JobResources& resources() const { return resources_; }

 private:
  void prepare_processes() const;
  void start_criu();
  void freeze_with_retries(ChunkStore& store, std::vector<StreamInfo>& streams);

  const Context& context_;
  Survey& survey_;
  Journal& journal_;
  FileDigests digests_;
  Path directory_;
  JobResources resources_;
  std::vector<UniqueFd> holds_;
  std::unique_ptr<CriuDump> dump_;
  bool with_trial_ = false;
  std::optional<TrialRestore> trial_;
};

}  // namespace ckpt
