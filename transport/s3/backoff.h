#pragma once

#include <random>

#include "core/base/wait.h"
#include "transport/s3/http.h"

namespace ckpt::s3 {

/// Whether the same request may well succeed a little later.
inline bool is_transient(const HttpReply& reply) {
  return reply.status == 0 || reply.status == 408 || reply.status == 429 || reply.status == 500 ||
         (reply.status >= 502 && reply.status <= 504);
}

/// The pauses between the tries of one request. They grow, and are random so that many requests
/// do not come back together.
class Backoff {
 public:
  /// Waits, and returns whether it is still before `deadline`.
  bool pause(Clock::time_point deadline, const std::function<bool()>& is_unwanted) {
    std::random_device random;
    const auto end = std::min(
        deadline, Clock::now() + longest_ / 2 + Duration(random() % (longest_.count() / 2)));
    longest_ = std::min(2 * longest_, Duration(5000));
    while (Clock::now() < end && !is_unwanted()) std::this_thread::sleep_for(kPollInterval);
    return end < deadline && !is_unwanted();
  }

 private:
  Duration longest_{50};
};

}  // namespace ckpt::s3
