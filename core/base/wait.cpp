#include "core/base/wait.h"

#include <atomic>

#include "core/base/error.h"
#include "core/base/log.h"

namespace ckpt {
namespace {

constexpr std::chrono::seconds kPatience(4);
std::atomic<bool> interrupted = false;

}  // namespace

void request_interrupt() noexcept { interrupted = true; }

bool was_interrupted() { return interrupted; }

void throw_if_interrupted() {
  if (interrupted) throw Error(Outcome::kUndone, "interrupted", "Run the command again.");
}

void WaitNotice::tick(std::uint64_t progress) {
  if (progress != progress_) {
    progress_ = progress;
    last_change_ = Clock::now();
  }
  if (stalled_for() > kPatience) log::note("waiting for " + subject_);
}

}  // namespace ckpt
