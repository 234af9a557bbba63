#pragma once

#include <functional>
#include <vector>

#include "core/base/cancellation.h"

namespace ckpt {

/// Gathers all that is in a command's way, so that the user hears of it at once.
class Blockers {
 public:
  explicit Blockers(Cancellation cancellation = {}) : cancellation_(cancellation) {}

  void add(Blocker blocker) { found_.push_back(std::move(blocker)); }
  void add(const std::vector<Blocker>& blockers);
  /// Runs `step`; if it refuses or fails, notes why and returns false. Damage and
  /// cancellation are thrown on.
  bool attempt(const std::function<void()>& step);

  bool empty() const { return found_.empty(); }
  const std::vector<Blocker>& list() const { return found_; }
  void throw_if_any() const;

 private:
  Cancellation cancellation_;
  std::vector<Blocker> found_;
};

}  // namespace ckpt
