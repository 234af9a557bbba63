#pragma once

#include "core/job/capture/company.h"
#include "core/job/verbs/round.h"

namespace ckpt {

struct RoundTarget {
  SnapshotRef snapshot;
  std::string parent;
  std::function<void()> before_commit;  ///< See SavePlan. It may be null.
};

/// The save within a round, which its link and its company can steer.
void save_round(const Context& context, const Round& round, const RoundTarget& target,
                SaveOptions options, Company& company);

}  // namespace ckpt
