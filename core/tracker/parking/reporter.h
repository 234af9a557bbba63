#pragma once

#include <mutex>

#include "core/tracker/driver.h"
#include "core/tracker/parking/protocol.h"
#include "core/tracker/sharing/descriptor.h"

namespace ckpt::tracker {

extern "C" [[gnu::visibility("default")]] parking::Condition ckpt_tracker_condition;

/// Keeps the process's condition, and sends it to those who give it orders whenever it has changed.
/// Any thread may call update(). The rest is for the tenant's.
class Reporter {
 public:
  enum Master : std::uint8_t { kArbiter, kCommander };

  /// With -1, hangs up.
  void connect(Master master, Descriptor socket);
  int socket_of(Master master);

  /// The next update() also answers that order.
  void answer(Master master, std::uint32_t order, parking::Answer answer);
  void note_failure(Failure failure);

  /// `change` gets the condition.
  void update(const auto& change) {
    const std::lock_guard lock(mutex_);
    const parking::Condition before = ckpt_tracker_condition;
    change(ckpt_tracker_condition);
    send_if_changed(before);
  }

 private:
  struct Link {
    Descriptor socket{-1};
    std::uint32_t order = 0;
    parking::Answer answer = parking::Answer::kDone;
    bool is_behind = true;
  };

  void send_if_changed(parking::Condition before);

  std::mutex mutex_;
  std::array<Link, 2> links_;
  parking::Terms terms_;
  Failure failure_;
};

}  // namespace ckpt::tracker
