#pragma once

#include <functional>
#include <set>
#include <vector>

#include "core/base/cancellation.h"

namespace ckpt {

/// What a command goes on in spite of, and where it notes that.
struct Tolerance {
  std::vector<ErrorId> allowed;  ///< The differences that the user accepts.
  std::vector<Blocker>* warnings = nullptr;
};

/// Gathers all that is in a command's way, so that the user hears of it at once.
class Blockers {
 public:
  explicit Blockers(Cancellation cancellation = {}, Tolerance tolerance = {})
      : cancellation_(cancellation), tolerance_(std::move(tolerance)) {}

  /// One that is tolerated becomes a warning. A message counts once.
  void add(Blocker blocker);
  void add(const std::vector<Blocker>& blockers);
  /// Runs `step`; if it refuses or fails, notes why and returns false. Damage and
  /// cancellation are thrown on.
  bool attempt(const std::function<void()>& step);

  bool empty() const { return found_.empty(); }
  const std::vector<Blocker>& list() const { return found_; }
  void throw_if_any() const;

 private:
  Cancellation cancellation_;
  Tolerance tolerance_;
  std::set<std::string> messages_;
  std::vector<Blocker> found_;
};

}  // namespace ckpt
