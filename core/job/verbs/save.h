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
  bool stops_later = false;  ///< A later save is to have `stop`.
};

/// The preflight of save(), which `check` runs too. It completes `survey` and adds what is in the
/// way. It leaves out the job if `survey` is empty, and the destination if there is none.
DestinationFacts check_save(const Context& context, Survey& survey,
                            const std::optional<SnapshotRef>& destination, bool replace,
                            const SaveOptions& options, Blockers& blockers);

// For the verbs that step through a Save:
struct CheckedJob;
struct SavePlan;
SavePlan plan_of(const SnapshotRef& destination, const CreateOptions& create,
                 const SaveOptions& options);
/// Puts a locked job through that preflight, and refuses if anything is in the way.
CheckedJob checked_for(const Context& context, CheckedJob job, const SavePlan& plan,
                       const SaveOptions& options);

/// `ckpt save`. If it throws kUndone or kRefused, the job runs as before.
void save(const Context& context, const SnapshotRef& destination, const CreateOptions& create,
          const SaveOptions& options);

}  // namespace ckpt
