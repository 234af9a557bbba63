#include "core/os/rest_clock.h"

#include <algorithm>

#include "core/os/procfs.h"

namespace ckpt {
namespace {

bool is_at_work(pid_t process) {
  return std::ranges::any_of(threads_of(process), [](pid_t thread) {
    const char state = status_or_blank(thread).state;
    return state == 'R' || state == 'D';
  });
}

}  // namespace

Duration RestClock::read() {
  if (Clock::now() - last_look_ < kStep) return rest_;
  if (std::ranges::none_of(process_tree(root_), is_at_work)) rest_ += kStep;
  last_look_ = Clock::now();
  return rest_;
}

}  // namespace ckpt
