#pragma once

#include <future>

#include "core/job/context.h"
#include "core/resources/job_resources.h"

namespace ckpt {

/// Adds what keeps this host from making a trial of the job that has `resources`.
void check_trial(const Context& context, const JobResources& resources, Blockers& blockers);

/// Restores a frozen job in namespaces of its own, as far as that can be done without its bulk
/// memory and without running it, and ends that copy.
class TrialRestore {
 public:
  /// Starts to get ready for the job that has `resources`, and still runs, below the private
  /// `directory`. It keeps the references.
  TrialRestore(const Context& context, CriuDump& dump, const JobResources& resources,
               Path directory);
  TrialRestore(const TrialRestore&) = delete;
  TrialRestore& operator=(const TrialRestore&) = delete;
  /// Waits until nothing is left of the copy.
  ~TrialRestore();

  /// Throws if CRIU fails, or if there can be no trial after all.
  void run(const Manifest& manifest, const std::vector<pid_t>& tree);

 private:
  struct Site {
    Path directory;
    Namespaces namespaces;
  };

  Site make_site(const std::set<pid_t>& pids, bool is_early);
  void run_at(const Site& site, const Manifest& manifest, const std::vector<pid_t>& tree);

  const Context& context_;
  CriuDump& dump_;
  const Path directory_;
  const pid_t mounts_of_;
  std::vector<pid_t> inits_;
  std::future<Site> early_site_;
};

}  // namespace ckpt
