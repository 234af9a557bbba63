#pragma once

#include "core/criu/late_plan.h"
#include "core/job/capture/spool.h"
#include "core/job/preflight/survey.h"

namespace ckpt {

/// Where a job's state waits on its way to storage, so that the job need not. The three share the
/// RAM that the host can spare.
struct Staging {
  struct Way {
    std::string id;             ///< Of the snapshot.
    bool is_directory = false;  ///< Where `recover` can find the GPU's state without a spool.
    bool is_in_memory = false;
    bool is_leaving = false;  ///< The job will not run again, so nothing can be stored late.
    bool with_precopy = false;
  };

  /// Refuses if a spool is needed and has no room.
  static Staging plan(const Context& context, const Survey& survey, const GpuEngine& engine,
                      const Way& way);

  LatePlan host;
  std::uint64_t pinned_bytes = 0;  ///< For tracked memory.
  Path spool;  ///< For the rest. Empty if that goes straight to the destination.
};

}  // namespace ckpt
