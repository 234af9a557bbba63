#pragma once

#include "core/job/verbs/save.h"
#include "core/store/series.h"

namespace ckpt {

struct SeriesOptions {
  unsigned keep = 2;
  /// Refuse unless the newest snapshot, if there is one, is of the same command.
  bool checks_job = false;
};

/// Saves the job as the next of the series, with the last as its parent, and only then removes the
/// oldest. Returns the new snapshot's address.
std::string save_next(const Context& context, const Collection& series, SaveOptions save_options,
                      const SeriesOptions& options);

}  // namespace ckpt
