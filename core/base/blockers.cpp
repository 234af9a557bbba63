#include "core/base/blockers.h"

#include <algorithm>

namespace ckpt {

void Blockers::add(const std::vector<Blocker>& blockers) {
  found_.insert(found_.end(), blockers.begin(), blockers.end());
}

bool Blockers::attempt(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    if (error.outcome() == Outcome::kDamaged || cancellation_.is_requested()) throw;
    if (error.blockers().empty()) add({0, error.what(), error.remedy()});
    add(error.blockers());
    return false;
  }
}

void Blockers::throw_if_any() const {
  std::vector<Blocker> distinct;
  for (const Blocker& blocker : found_) {
    const auto is_same = [&](const Blocker& other) { return other.message == blocker.message; };
    if (std::none_of(distinct.begin(), distinct.end(), is_same)) distinct.push_back(blocker);
  }
  if (!distinct.empty()) throw Error(std::move(distinct));
}

}  // namespace ckpt
