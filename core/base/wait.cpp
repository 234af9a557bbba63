#include "core/base/wait.h"

#include "core/base/log.h"

namespace ckpt {
namespace {

constexpr std::chrono::seconds kPatience(4);

}  // namespace

void WaitNotice::tick(std::uint64_t progress) {
  if (progress != progress_) {
    progress_ = progress;
    last_change_ = Clock::now();
  }
  if (stalled_for() > kPatience) log::note("waiting for " + subject_);
}

}  // namespace ckpt
