#pragma once

#include <atomic>
#include <optional>

#include "core/tracker/protocol.h"

namespace ckpt::tracker {

struct Tracker;

/// What a job that shares a GPU is told is free: all that would be, if the other jobs were parked
/// and it were not. Any thread may use it.
class FreeMemory {
 public:
  explicit FreeMemory(Tracker& tracker) : tracker_(tracker) {}

  /// `gpu` is that of the thread's context. Nothing if the driver's answer is to stand.
  std::optional<std::uint64_t> on(int gpu);

 private:
  Tracker& tracker_;
  // The last good answer, and the process's own tracked memory then. 0 if there was none.
  std::array<std::atomic<std::uint64_t>, kGpusMax> capacities_{};
};

}  // namespace ckpt::tracker
