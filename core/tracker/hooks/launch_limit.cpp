#include "core/tracker/hooks/launch_limit.h"

#include "core/tracker/futex.h"

namespace ckpt::tracker {
namespace {

constexpr timespec kLookAgain{0, 1'000'000};

}  // namespace

bool LaunchLimit::is_in_force() const {
  const std::int64_t until = until_;
  return until != 0 && captures_ == 0 && now().count() < until;
}

void LaunchLimit::wait_for_credit() {
  if (!is_in_force()) return;
  ++waiting_;
  do {
    --launching_;
    while (is_in_force() && credits_ == 0) sleep_while(&credits_, 0, &kLookAgain);
    ++launching_;
  } while (credits_.exchange(0) == 0 && is_in_force());
  --waiting_;
}

void LaunchLimit::impose(std::chrono::seconds lapse) {
  until_ = (now() + lapse).count();
  // A credit that is left over was for a launch that went on when the limit lapsed.
  if (waiting_ == 0) credits_ = 0;
}

void LaunchLimit::lift() {
  if (until_.exchange(0) != 0) wake_all(&credits_);
}

void LaunchLimit::allow_one() {
  if (waiting_ == 0) return;
  credits_ = 1;
  wake_all(&credits_);
}

}  // namespace ckpt::tracker
