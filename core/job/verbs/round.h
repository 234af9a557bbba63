#pragma once

#include "core/job/capture/round_link.h"
#include "core/job/group/memo.h"
#include "core/job/verbs/save.h"
#include "core/store/ledger.h"

namespace ckpt {

/// One snapshot of a series.
struct Round {
  Writer writer;
  std::shared_ptr<RoundLink> link;
  ProcessId job;  ///< Refuse if the PID is no longer this one's.
  unsigned keep = 2;
  CheckedParts checked;  ///< What check_newest() has just found.
  /// A notice may make it the last. It then needs a trial restore, as one with `stop` does.
  bool may_be_last = false;
  /// Take nothing over from a parent that would first have to be read.
  bool is_hurried = false;
  /// The job may be yet to make some of its `files`, which are then left out with a warning.
  bool may_lack_files = false;
  std::optional<Seat> seat;  ///< If the job has other nodes. It then needs no `may_be_last`.
};

/// Saves the job as the next of the series, under the writer's lease, and only then removes the
/// oldest. The parent is the last of the series, or `first_parent` if it is empty. A writer that
/// has not begun is refused unless the job descends from the series. Returns the new snapshot's
/// address.
std::string save_next(const Context& context, const Collection& series, const Round& round,
                      const std::string& first_parent, const SaveOptions& options);

/// The same for a node other than node 0, which alone writes `series` and has its lease. Saves this
/// node's part of that round among its `parts`, and returns once the whole snapshot counts.
std::string save_part(const Context& context, const Collection& series, const Collection& parts,
                      const Round& round, const SaveOptions& options);

}  // namespace ckpt
