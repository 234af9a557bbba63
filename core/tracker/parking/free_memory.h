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
  /// What the process may have of a GPU with `total_bytes`. The rest is for the contexts of jobs
  /// that come later, without which it could not wake while they live. It is told that this is the
  /// GPU's size, since servers plan to use a share of that, and go a little beyond their plan.
  static std::uint64_t share_of(std::uint64_t total_bytes);
  /// How much more of that it may track. Call it within the gate.
  std::uint64_t allowance_on(int gpu);

 private:
  std::uint64_t own_bytes(int gpu) const;
  std::optional<std::uint64_t> without_neighbours(int gpu);

  Tracker& tracker_;
  // The last good answer, and the process's own tracked memory then. 0 if there was none.
  std::array<std::atomic<std::uint64_t>, kGpusMax> capacities_{};
  std::array<std::atomic<std::uint64_t>, kGpusMax> totals_{};  // 0 until it is known
};

}  // namespace ckpt::tracker
