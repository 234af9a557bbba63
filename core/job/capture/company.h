#pragma once

#include "core/job/capture/save_phases.h"

namespace ckpt {

/// Those who save other parts of the same job, and have a say between the phases of a Save. A job
/// on one node has none, and so these steps do nothing. Any but the last may throw.
class Company {
 public:
  virtual ~Company() = default;

  /// Before the Save exists.
  virtual void join(Survey& /*survey*/, SavePlan& /*plan*/) {}
  virtual void before_pause() {}
  virtual void before_capture() {}
  virtual void after_capture(Save& /*save*/) {}
  /// As SavePlan::before_commit.
  virtual void before_commit() {}
  /// Returns once the snapshot counts.
  virtual void after_commit() {}
  /// The Save is about to be aborted.
  virtual void give_up(const Error& /*cause*/) {}
};

}  // namespace ckpt
