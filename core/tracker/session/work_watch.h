#pragma once

#include <chrono>
#include <optional>

#include "core/tracker/driver.h"

// Waits for the job's GPU work from a thread of the tracker's, which has locked `session_mutex`.
namespace ckpt::tracker {

struct Tracker;

/// Tells whether the work that the job has launched has finished, and never waits for it.
class WorkWatch {
 public:
  explicit WorkWatch(Tracker& tracker) : tracker_(tracker) {}

  bool has_settled();
  /// The job may have queued work in other ways than by a launch.
  void forget() { marked_launches_.reset(); }

 private:
  Tracker& tracker_;
  // The job's launches at the last mark_work(), and whether that work is done.
  std::optional<std::uint64_t> marked_launches_;
  bool is_marked_work_done_ = false;
};

/// Whether the work that is under way ends within `patience`. The caller holds `contexts_mutex`.
bool wait_for_progress(Tracker& tracker, std::chrono::milliseconds patience);

/// Loads and checks the kernels on each GPU that needs them, if the work that is under way ends
/// within `patience`. Gives the reserves up for that. The gate must be open.
Failure prepare_kernels(Tracker& tracker, std::chrono::milliseconds patience);

}  // namespace ckpt::tracker
