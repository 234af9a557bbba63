#pragma once

#include "core/job/journal.h"
#include "core/job/survey.h"
#include "core/criu/run.h"
#include "core/process/job_files.h"

// What `save` and `migrate` settle before they touch the job.
namespace ckpt {

/// A job that is about to be captured. Other commands stay away from it for as long as this lives.
class Capture {
 public:
  /// Adds what is in the way, without touching the job.
  Capture(const Context& context, pid_t pid, Blockers& blockers);

  std::uint64_t expected_bytes() const { return expected_bytes_; }
  Survey& survey() { return survey_; }
  const CriuProgram& criu() const { return criu_; }

  /// Chooses the engine, and returns the journal, not yet written, of a snapshot called `id`.
  Journal& begin(const std::string& id);
  Journal& journal() { return journal_; }
  bool may_stream() const { return streaming_; }
  /// A directory that takes the whole capture faster than a destination would, if there is one.
  std::optional<Path> find_fast_spool() const { return fast_spool_for(expected_bytes_); }
  /// The same, or failing that one on disk. Refuses if there is none.
  Path require_spool(bool for_gpu_only) const;

 private:
  std::optional<Path> fast_spool_for(std::uint64_t bytes) const;
  bool has_room(const Path& spool, std::uint64_t bytes) const;

  const Context& context_;
  Survey survey_;
  std::optional<JobLock> lock_;
  CriuProgram criu_;
  std::uint64_t expected_bytes_ = 0;
  bool streaming_ = false;
  Journal journal_;
};

/// Notes in `manifest` the files and sockets that `tree` has, and returns the files.
std::vector<HeldFile> describe_surroundings(Pipeline& pipeline, const std::vector<pid_t>& tree,
                                            Manifest& manifest);

/// The manifest that a snapshot of the job would have, as far as that can be told while it runs.
Manifest describe_running_job(const Context& context, const Survey& survey);

}  // namespace ckpt
