#include "core/tracker/tracker.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>

#include "core/tracker/own_image.h"
#include "core/tracker/session.h"

namespace ckpt::tracker {

extern "C" {
[[gnu::visibility("default")]] constinit Status ckpt_tracker_status;
}

namespace {

constinit std::atomic<Tracker*> instance = nullptr;

// The driver does not work in the child if it had started in the parent, so nothing is lost.
void forget_in_child() {
  instance = nullptr;
  ckpt_tracker_status = {.has_ungated = ckpt_tracker_status.has_ungated};
  close_session_descriptors();
}

[[gnu::constructor]] void start() {
  ::pthread_atfork(nullptr, nullptr, forget_in_child);
  detach_from_own_file();
}

}  // namespace

bool Tracker::wait_for_shadows() const {
  const auto has_shadows = [this] {
    return std::ranges::any_of(shadow_bytes, [](const auto& bytes) { return bytes != 0; });
  };
  if (!has_shadows()) return false;
  while (has_shadows()) ::usleep(1000);
  return true;
}

Tracker& tracker() {
  Tracker* found = instance;
  if (found != nullptr) return *found;
  auto* made = new Tracker(ckpt_tracker_status);
  if (instance.compare_exchange_strong(found, made)) return *made;
  delete made;
  return *found;
}

}  // namespace ckpt::tracker
