#include "core/tracker/ration.h"

#include "core/tracker/futex.h"

namespace ckpt::tracker {
namespace {

constexpr timespec kLookAgain{0, 1'000'000};

}  // namespace

bool Ration::holds_back() const {
  const std::int64_t until = until_;
  return until != 0 && captures_ == 0 && now().count() < until;
}

void Ration::wait_for_leave() {
  if (!holds_back()) return;
  ++waiting_;
  do {
    --launching_;
    while (holds_back() && credits_ == 0) sleep_while(&credits_, 0, &kLookAgain);
    ++launching_;
  } while (credits_.exchange(0) == 0 && holds_back());
  --waiting_;
}

void Ration::impose(std::chrono::seconds lapse) {
  until_ = (now() + lapse).count();
  // Whoever it was meant for has gone without it.
  if (waiting_ == 0) credits_ = 0;
}

void Ration::lift() {
  if (until_.exchange(0) != 0) wake_all(&credits_);
}

void Ration::allow_one() {
  if (waiting_ == 0) return;
  credits_ = 1;
  wake_all(&credits_);
}

}  // namespace ckpt::tracker
