#pragma once

#include "core/job/preflight/survey.h"
#include "core/store/series.h"

namespace ckpt {

struct SaveOptions {
  pid_t pid = 0;
  bool stop = false;
  bool skips_trial = false;  ///< End the job without making sure that CRIU can restore it.
  CaptureOptions capture;
  std::vector<KeyValue> labels;

  // For a series:
  std::optional<ProcessId> only_process;  ///< Refuse if `pid` is not this one.
  bool stops_later = false;               ///< A later save is to have `stop`.
};

/// The preflight of save(), which `check` runs too. It completes `survey` and adds what is in the
/// way. It leaves out the job if `survey` is empty, and the destination if there is none.
DestinationFacts check_save(const Context& context, Survey& survey,
                            const std::optional<SnapshotRef>& destination, bool replace,
                            const SaveOptions& options, Blockers& blockers);

/// `ckpt save`. If it throws kUndone or kRefused, the job runs as before.
void save(const Context& context, const SnapshotRef& destination, const CreateOptions& create,
          const SaveOptions& options);

/// One snapshot of a series.
struct Round {
  unsigned keep = 2;
  /// Refuse unless the newest snapshot, if there is one, is of the same command.
  bool checks_job = false;
  CheckedParts checked;  ///< What check_newest() has just found.
};

/// Saves the job as the next of the series, and only then removes the oldest. The parent is the
/// last of the series, or `first_parent` if it is empty. Returns the new snapshot's address.
std::string save_next(const Context& context, const Collection& series, const Round& round,
                      const std::string& first_parent, const SaveOptions& options);

}  // namespace ckpt
