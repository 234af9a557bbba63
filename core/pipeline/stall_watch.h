#pragma once

#include <atomic>
#include <future>

#include "core/base/cancellation.h"
#include "core/pipeline/monitor.h"

namespace ckpt {

/// Cancels a command that moves no byte and begins no phase for too long, while this lives.
class StallWatch {
 public:
  /// A `limit` of 0 is none.
  StallWatch(Monitor& monitor, Cancellation cancellation, Duration limit);
  StallWatch(const StallWatch&) = delete;
  StallWatch& operator=(const StallWatch&) = delete;
  ~StallWatch() { stop_.set_value(); }

  /// For a step that is silent by its nature.
  void extend(Duration more) { extension_ = more.count(); }
  bool has_struck() const { return has_struck_; }

 private:
  std::atomic<Duration::rep> extension_ = 0;
  std::atomic<bool> has_struck_ = false;
  std::promise<void> stop_;
  std::future<void> thread_;
};

}  // namespace ckpt
