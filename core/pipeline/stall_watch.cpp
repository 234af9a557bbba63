#include "core/pipeline/stall_watch.h"

#include "core/base/wait.h"

namespace ckpt {

StallWatch::StallWatch(Monitor& monitor, Cancellation cancellation, Duration limit) {
  if (limit == Duration(0)) return;
  auto watch = [this, &monitor, cancellation, limit, stop = stop_.get_future()] {
    std::pair<std::uint64_t, std::string> progress;
    Clock::time_point since = Clock::now();
    while (!has_struck_ && !is_ready(stop, 10 * kPollInterval)) {
      const Monitor::Gauges& gauges = monitor.gauges();
      const std::pair now(gauges.plain_bytes + gauges.stored_bytes, monitor.progress().phase);
      if (std::exchange(progress, now) != now) since = Clock::now();
      has_struck_ = Clock::now() - since > limit + Duration(extension_);
    }
    if (has_struck_) cancellation.request();
  };
  thread_ = std::async(std::launch::async, std::move(watch));
}

}  // namespace ckpt
