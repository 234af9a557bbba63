#include "core/base/blockers.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace ckpt {

void Blockers::add(Blocker blocker) {
  using enum Blocker::Weight;
  if (!messages_.insert(blocker.message).second) return;
  const bool is_allowed = std::ranges::count(tolerance_.allowed, blocker.id) > 0;
  if (blocker.weight == kWarns || (blocker.weight == kDiffers && is_allowed)) {
    std::vector<Blocker>* warnings = tolerance_.warnings;
    if (warnings != nullptr &&
        std::ranges::count(*warnings, blocker.message, &Blocker::message) == 0)
      warnings->push_back(std::move(blocker));
    return;
  }
  if (std::exchange(blocker.weight, kBlocks) == kDiffers)
    blocker.remedy +=
        fmt::format(" To accept the difference, add --allow {}.", to_string(blocker.id));
  found_.push_back(std::move(blocker));
}

void Blockers::add(const std::vector<Blocker>& blockers) {
  for (const Blocker& blocker : blockers) add(blocker);
}

bool Blockers::attempt(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    if (error.outcome() == Outcome::kDamaged || cancellation_.is_requested()) throw;
    add(error.causes());
    return false;
  }
}

void Blockers::throw_if_any() const {
  if (!found_.empty()) throw Error(found_);
}

}  // namespace ckpt
