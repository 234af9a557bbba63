#pragma once

#include <future>

#include "core/job/context.h"

namespace ckpt {

/// Restores a frozen job in namespaces of its own, as far as that can be done without its bulk
/// memory and without running it, and ends that copy.
class TrialRestore {
 public:
  /// Starts to get ready for the job `tree`, which still runs, below the private `directory`. It
  /// keeps the references.
  TrialRestore(const Context& context, CriuDump& dump, const std::vector<pid_t>& tree,
               Path directory);
  TrialRestore(const TrialRestore&) = delete;
  TrialRestore& operator=(const TrialRestore&) = delete;
  /// Waits until nothing is left of the copy.
  ~TrialRestore();

  /// Throws if CRIU fails. Where this host cannot restore any job, it only warns.
  void run(const Manifest& manifest, const std::vector<pid_t>& tree);

 private:
  struct Site {
    Path directory;
    Namespaces namespaces;
  };

  Site make_site(pid_t root, const std::set<pid_t>& pids, bool is_early);
  void run_at(const Site& site, const Manifest& manifest, const std::vector<pid_t>& tree);

  const Context& context_;
  CriuDump& dump_;
  const Path directory_;
  std::vector<pid_t> inits_;
  std::future<Site> early_site_;
};

}  // namespace ckpt
